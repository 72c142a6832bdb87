#include "driver/devices.hpp"
#include "execute/run.hpp"
#include "support/config.hpp"

namespace streamcopy::detail {

policy current_policy() {
  return {driver().has_batch && configured(setting::use_batch) != 0,
          configured(setting::overlap_threshold)};
}

call_facts gather_facts(const stream_call& call, read_mode read) {
  return {.read = read,
          .stream = call.facts(),
          .device = call.device(),
          .has_batch = driver().has_batch,
          .rules = current_policy(),
          .chunk_bytes = configured(setting::chunk_size),
          .inline_bytes = configured(setting::inline_size)};
}

call_facts gather_facts(const stream_call& call, read_mode read, kernel_use kernel) {
  using enum setting;
  call_facts facts = gather_facts(call, read);
  facts.kernel = kernel;
  if (kernel != kernel_use::never) facts.kernels = look_at_kernels(call, kernel_set::copy);
  facts.upload = {configured(upload_kernel_min_pieces), configured(upload_kernel_max_size),
                  configured(upload_kernel_blocks)};
  facts.download = {configured(download_kernel_min_pieces), configured(download_kernel_max_size),
                    configured(download_kernel_blocks)};
  facts.on_device = {configured(device_kernel_min_pieces), configured(device_kernel_max_size),
                     4 * static_cast<std::size_t>(traits_of(call.device()).multiprocessors)};
  facts.view_kernel_pitch_bytes = configured(view_kernel_max_pitch);
  return facts;
}

}  // namespace streamcopy::detail
