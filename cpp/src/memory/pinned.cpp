#include "memory/pools.hpp"

#include <streamcopy/memory.hpp>

namespace streamcopy {
namespace detail {

std::byte* pin_slab(std::size_t nbytes) {
  // In a primary context, because pinned memory dies with the context that it came from.
  const device_scope scope{current_device()};
  void* base = nullptr;
  const CUresult code =
      cu().MemHostAlloc.raw(&base, nbytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  if (code == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  if (code != CUDA_SUCCESS) fail(code, cu().MemHostAlloc.name);
  return static_cast<std::byte*>(base);
}

std::size_t unpin_unused(arena& slabs) {
  if (slabs.capacity_bytes() == 0) return 0;
  const device_scope scope{current_device()};
  return free_unused(slabs, [](std::byte* base) { return cu().MemFreeHost.raw(base); });
}

arena& pinned_cache() {
  struct cache : arena {
    cache() : arena{2 * mib} {}
  };
  return immortal<cache>();
}

}  // namespace detail

std::shared_ptr<std::byte> allocate_pinned(std::size_t nbytes) {
  using namespace detail;
  static_cast<void>(cu());  // Even an empty allocation reports a missing driver or a fork.
  if (nbytes == 0) return {};
  std::byte* data = allocate_or_reclaim(nbytes, "pinned", [nbytes] {
    if (std::byte* cached = pinned_cache().take(nbytes)) return cached;
    const std::size_t slab_bytes = pinned_cache().slab_bytes_for(nbytes);
    std::byte* base = pin_slab(slab_bytes);
    if (base != nullptr) pinned_cache().add(base, slab_bytes, nbytes);
    return base;
  });
  return {data, [nbytes](std::byte* unused) {
            if (!forked_after_use()) pinned_cache().give(unused, nbytes);
          }};
}

}  // namespace streamcopy
