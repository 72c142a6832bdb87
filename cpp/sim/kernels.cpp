#include "world.hpp"

#include "kernels/bodies.hpp"

#include <cstring>

// It runs streamcopy's own kernels, from the source that the PTX is built from, and no others.
namespace sim {
namespace {

namespace kernels = streamcopy::kernels;

/// A kernel's view of memory. Anything that the device cannot address is a fault.
class device_view {
 public:
  explicit device_view(const context& owner) : owner_{owner} {}

  char* at(kernels::u64 address, kernels::u64 nbytes) {
    auto found = seen_.upper_bound(address);
    if (found == seen_.end() || address < found->second->address) {
      const std::scoped_lock lock{world().mutex};
      const auto range = find_allocation(address);
      require(range && range->live && range->kind != memory_kind::registered,
              CUDA_ERROR_ILLEGAL_ADDRESS);
      require(reaches(owner_, *range), CUDA_ERROR_ILLEGAL_ADDRESS);
      found = seen_.emplace(range->address + range->nbytes, range).first;
    }
    require(nbytes <= found->first - address, CUDA_ERROR_ILLEGAL_ADDRESS);
    return found->second->backing + (address - found->second->address);
  }

 private:
  const context& owner_;
  std::map<CUdeviceptr, std::shared_ptr<allocation>> seen_;  // By end address.
};

template <class Arguments>
operation emulate(const void* given, const context& owner, kernels::u64 threads) {
  return {.run = [arguments = *static_cast<const Arguments*>(given), &owner, threads] {
    device_view memory{owner};
    for (kernels::u64 index = threads; index-- > 0;)
      kernels::run(memory, arguments, {index, threads});
  }};
}

template <>
operation emulate<kernels::load_arguments>(const void* given, const context&, kernels::u64) {
  return {.cost_ns = 10.0 * static_cast<const kernels::load_arguments*>(given)->rounds};
}

struct function {
  const char* name;
  operation (*prepare)(const void*, const context&, kernels::u64);
  context* owner;
};

using kernel_set = std::vector<function>;

CUresult ModuleLoadData(CUmodule* handle, const void* image) {
  static auto* const loaded = new std::deque<kernel_set>;
  unsafe_during_capture();
  require(std::strstr(static_cast<const char*>(image), ".version") != nullptr,
          CUDA_ERROR_INVALID_PTX);
  require(world().version >= 12080, CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
  log_call("cuModuleLoadData", 0);
  drain_all();
  context* owner = &current_context();
#define SIM_KERNEL(name, Arguments) {#name, emulate<kernels::Arguments>, owner},
  loaded->push_back({STREAMCOPY_KERNELS(SIM_KERNEL)});
#undef SIM_KERNEL
  for (const auto& each : loaded->back()) {
    const auto entry_line = std::string{".entry "} + each.name + '(';
    require(std::strstr(static_cast<const char*>(image), entry_line.c_str()) != nullptr,
            CUDA_ERROR_INVALID_PTX);
  }
  *handle = reinterpret_cast<CUmodule>(&loaded->back());
  return CUDA_SUCCESS;
}

CUresult ModuleGetFunction(CUfunction* found, CUmodule handle, const char* name) {
  for (auto& each : *reinterpret_cast<kernel_set*>(handle)) {
    *found = reinterpret_cast<CUfunction>(&each);
    if (std::strcmp(each.name, name) == 0) return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult LaunchKernel(CUfunction handle, unsigned blocks, unsigned, unsigned, unsigned threads,
                      unsigned, unsigned, unsigned, CUstream stream_handle, void** arguments,
                      void**) {
  stream& lane = find_stream(stream_handle);
  const auto& kernel = *reinterpret_cast<const function*>(handle);
  require(kernel.owner == lane.owner, CUDA_ERROR_INVALID_HANDLE);
  require(blocks > 0 && threads > 0 && threads <= kernels::block_size);
  operation work = kernel.prepare(arguments[0], *lane.owner, kernels::u64{blocks} * threads);
  work.takes_slot = true;
  enqueue(lane, std::move(work));
  log_call("cuLaunchKernel", blocks);
  return CUDA_SUCCESS;
}

}  // namespace

symbols kernel_symbols() {
  return {SIM_SYMBOL(ModuleLoadData, 2000), SIM_SYMBOL(ModuleGetFunction, 2000),
          SIM_SYMBOL(LaunchKernel, 4000)};
}

}  // namespace sim
