#include "kernels/launch.hpp"

#include "completion/background.hpp"
#include "driver/devices.hpp"
#include "driver/modules.hpp"
#include "driver/wait_gate.hpp"
#include "support/config.hpp"

#include <array>
#include <map>
#include <mutex>

namespace streamcopy::detail {
namespace {

const char* const copy_ptx =
#include "copy.ptx.inc"
    ;
const char* const add_ptx =
#include "add.ptx.inc"
    ;
const char* const add_sm_90_ptx =
#include "add_sm_90.ptx.inc"
    ;

#define STREAMCOPY_NAME(name, Arguments) #name,
constexpr std::array copy_names{STREAMCOPY_COPY_KERNELS(STREAMCOPY_NAME)};
constexpr std::array add_names{STREAMCOPY_ADD_KERNELS(STREAMCOPY_NAME)};
#undef STREAMCOPY_NAME

struct kernel_id {
  kernel_set set;
  std::ptrdiff_t position;
};

consteval kernel_id identify(std::string_view name) {
  const auto* found = std::ranges::find(copy_names, name);
  if (found != copy_names.end()) return {kernel_set::copy, found - copy_names.begin()};
  return {kernel_set::add, std::ranges::find(add_names, name) - add_names.begin()};
}

loaded_module load(kernel_set which, int device) {
  if (which == kernel_set::copy) return load_module(copy_ptx, copy_names);
  return load_module(traits_of(device).compute_major >= 9 ? add_sm_90_ptx : add_ptx, add_names);
}

/// The first launch of a kernel that can fail an assertion waits for the GPU, as loading does. So
/// each is launched now with nothing to do.
void rehearse_adding(const loaded_module& loaded, const stream_scope& stream) {
  if (stream.capturing()) return;
  const auto launch_idle = [&](kernel_id id, const auto& arguments) {
    launch_function(loaded.functions[id.position], 1, kernels::block_size, &arguments, stream);
  };
  const kernels::atomic_arguments no_rows{.units = 1};
  launch_idle(identify("add_scalars"), no_rows);
  launch_idle(identify("add_vectors"), no_rows);
  if (traits_of(stream.device()).compute_major >= 9) launch_idle(identify("add_in_bulk"), no_rows);
  launch_idle(identify("add_grouped"), kernels::grouped_arguments{});
}

class module_table {
 public:
  const loaded_module* find(const stream_scope& stream, kernel_set which) {
    const std::pair key{stream.context_id(), which};
    const std::scoped_lock lock{mutex_};
    const auto found = by_context_.find(key);
    return found != by_context_.end() ? &found->second : nullptr;
  }

  const loaded_module& add(const stream_scope& stream, kernel_set which,
                           const loaded_module& loaded) {
    const std::pair key{stream.context_id(), which};
    const std::scoped_lock lock{mutex_};
    return by_context_.try_emplace(key, loaded).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<std::uint64_t, kernel_set>, loaded_module> by_context_;
};

module_table& modules() { return immortal<module_table>(); }

kernel_state state_of(const loaded_module& known) {
  return {.refusal = known.refusal, .loaded = known.refusal == nullptr};
}

}  // namespace

kernel_state look_at_kernels(const stream_scope& stream, kernel_set which) {
  if (const loaded_module* known = modules().find(stream, which)) return state_of(*known);
  if (wait_is_pending()) collect_all();
  return {.refusal = foreseen_refusal(stream.device()),
          .stream_busy = stream.capturing() || !stream.idle(),
          .wait_pending = wait_is_pending()};
}

kernel_state load_kernels(const stream_scope& stream, kernel_set which) {
  if (const loaded_module* known = modules().find(stream, which)) return state_of(*known);
  collect_all();
  const blocking_permit permit;
  if (!permit) return {.refusal = nullptr, .wait_pending = true};
  const loaded_module loaded = load(which, stream.device());
  if (which == kernel_set::add && loaded.refusal == nullptr) rehearse_adding(loaded, stream);
  return state_of(modules().add(stream, which, loaded));
}

void require_kernels(const kernel_state& state) {
  if (const char* refusal = state.why_not(load_when::needed)) {
    fail_unsupported("cuModuleLoadData", refusal);
  }
}

std::size_t blocks_for(std::size_t threads, traffic kind, const stream_scope& stream,
                       std::size_t bytes_in_flight_a_warp) {
  std::size_t most = 4 * static_cast<std::size_t>(traits_of(stream.device()).multiprocessors);
  if (kind != traffic::device) {
    const std::size_t full = configured(kind == traffic::upload ? setting::upload_kernel_blocks
                                                                : setting::download_kernel_blocks);
    constexpr std::size_t for_small_pieces = 16;
    constexpr std::size_t short_launch_threads = 4 * kernels::block_size;
    most = std::clamp(full * bytes_a_warp(SIZE_MAX, 0) / bytes_in_flight_a_warp, full,
                      std::max(full, for_small_pieces));
    if (threads <= short_launch_threads) most = std::max<std::size_t>(most, 4);
  }
  return std::min(divide_up(threads, kernels::block_size), most);
}

#define STREAMCOPY_DEFINE(name, Arguments)                                          \
  void launch(const kernels::Arguments& arguments, std::size_t blocks,              \
              const stream_scope& stream) {                                         \
    constexpr kernel_id id = identify(#name);                                       \
    launch_function(modules().find(stream, id.set)->functions[id.position], blocks, \
                    kernels::block_size, &arguments, stream);                       \
  }
STREAMCOPY_COPY_KERNELS(STREAMCOPY_DEFINE)
STREAMCOPY_ADD_KERNELS(STREAMCOPY_DEFINE)
#undef STREAMCOPY_DEFINE

}  // namespace streamcopy::detail
