#include "pieces/kernel.hpp"

#include "driver/wait_gate.hpp"
#include "lifetime/background.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <mutex>

namespace streamcopy::detail {
namespace {

const char* const ptx =
#include "kernels.ptx.inc"
    ;

constexpr std::array names{"copy_pieces", "copy_few_pieces", "copy_rows", "copy_strided",
                           "load_sms"};
constexpr std::size_t blocks_that_fill_the_link = 16;

struct kernel_set {
  std::array<CUfunction, names.size()> functions{};
  std::size_t multiprocessors{};
  const char* refusal{};
};

class module_table {
 public:
  const kernel_set* find(std::uint64_t context_id) {
    const std::scoped_lock lock{mutex_};
    const auto found = by_context_.find(context_id);
    return found != by_context_.end() ? &found->second : nullptr;
  }

  const kernel_set* add(std::uint64_t context_id, const kernel_set& loaded) {
    const std::scoped_lock lock{mutex_};
    return &by_context_.try_emplace(context_id, loaded).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, kernel_set> by_context_;
};

const char* lasting_refusal(CUresult code) {
  switch (code) {
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION: return "the kernel needs a CUDA 12.8 or later driver";
    case CUDA_ERROR_INVALID_PTX:
    case CUDA_ERROR_NO_BINARY_FOR_GPU: return "the kernel needs compute capability 7.0 or later";
    case CUDA_ERROR_JIT_COMPILER_NOT_FOUND:
    case CUDA_ERROR_JIT_COMPILATION_DISABLED:
      return "the driver's PTX compiler is missing or disabled";
    default: return nullptr;
  }
}

kernel_set load(int device) {
  kernel_set loaded;
  loaded.multiprocessors =
      static_cast<std::size_t>(device_attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
  CUmodule handle = nullptr;
  const CUresult code = cu().ModuleLoadData.raw(&handle, ptx);
  loaded.refusal = lasting_refusal(code);
  if (loaded.refusal != nullptr) return loaded;
  if (code != CUDA_SUCCESS) fail(code, cu().ModuleLoadData.name);
  // With lazy loading, this is the step that waits for the GPU.
  for (std::size_t i = 0; i < names.size(); ++i) {
    cu().ModuleGetFunction(&loaded.functions.at(i), handle, names.at(i));
  }
  return loaded;
}

const kernel_set& loaded_module(const stream_scope& stream) {
  return *immortal<module_table>().find(stream.context_id());
}

}  // namespace

const char* why_no_kernel(const stream_scope& stream, load_when urgency) {
  auto& table = immortal<module_table>();
  const std::uint64_t context_id = stream.context_id();
  if (const kernel_set* known = table.find(context_id)) return known->refusal;
  if (urgency == load_when::idle && (stream.capturing() || !stream.idle())) {
    return "the kernel is not loaded, and loading would wait for the stream; call warm_up() first";
  }
  collect_all();
  const blocking_permit permit;
  if (!permit) {
    return "the kernel cannot be loaded while a memory wait is pending; call warm_up() first";
  }
  return table.add(context_id, load(stream.device()))->refusal;
}

void launch_blocks(kernel_name which, void* arguments, std::size_t blocks,
                   const stream_scope& stream) {
  cu().LaunchKernel(loaded_module(stream).functions.at(static_cast<std::size_t>(which)),
                    static_cast<unsigned>(blocks), 1U, 1U, kernels::block_size, 1U, 1U, 0U,
                    stream.handle(), &arguments, nullptr);
}

void launch(kernel_name which, void* arguments, std::size_t threads, bool host_traffic,
            const stream_scope& stream) {
  const std::size_t most =
      host_traffic ? blocks_that_fill_the_link : 4 * loaded_module(stream).multiprocessors;
  launch_blocks(which, arguments, std::min(divide_up(threads, kernels::block_size), most), stream);
}

std::size_t segment_bytes(std::size_t total_bytes) noexcept {
  return std::clamp(std::bit_floor(total_bytes / 4096), 4 * kib, 64 * kib);
}

}  // namespace streamcopy::detail
