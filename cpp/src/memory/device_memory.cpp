#include "lifetime/guard.hpp"
#include "memory/pools.hpp"

#include <streamcopy/memory.hpp>

#include <limits>

// Memory comes back only when no stream needs it any more, so freeing takes no stream, and an
// array can outlive the stream that it was made on.
namespace streamcopy {
namespace detail {
namespace {

// Small arrays come from slabs: that takes no driver call, and memory operations, which refuse
// pool memory, can use them as flags.
constexpr std::size_t largest_from_slabs = 64 * kib;

std::atomic<std::size_t> pool_bytes_in_use{0};

class device_memory {
 public:
  arena slabs{2 * mib};

  /// Null if the device has no stream-ordered pools.
  CUmemoryPool pool(int device) {
    const std::scoped_lock lock{mutex_};
    if (pool_ == nullptr &&
        device_attribute(device, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0) {
      CUmemPoolProps properties{};
      properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
      properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
      properties.location.id = device;
      cu().MemPoolCreate(&pool_, &properties);
    }
    if (pool_ != nullptr && !keeps_memory_) {
      cuuint64_t keep_bytes = std::numeric_limits<cuuint64_t>::max();
      cu().MemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_bytes);
      keeps_memory_ = true;
    }
    return pool_;
  }

  CUmemoryPool pool_if_made() {
    const std::scoped_lock lock{mutex_};
    return pool_;
  }

 private:
  std::mutex mutex_;
  CUmemoryPool pool_{};
  bool keeps_memory_{};
};

struct all_devices : std::vector<device_memory> {
  all_devices() : std::vector<device_memory>(static_cast<std::size_t>(cu().info.device_count)) {}
};

device_memory& memory_of(int device) { return immortal<all_devices>().at(device); }

std::byte* address_or_null(CUresult code, const char* call, CUdeviceptr address) {
  if (code == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  if (code != CUDA_SUCCESS) fail(code, call);
  return reinterpret_cast<std::byte*>(address);
}

std::shared_ptr<std::byte> lend(arena& slabs, std::byte* data, std::size_t nbytes) {
  return {data, [&slabs, nbytes](std::byte* unused) {
            if (!forked_after_use()) slabs.give(unused, nbytes);
          }};
}

std::shared_ptr<std::byte> from_slabs(std::size_t nbytes, int device) {
  arena& slabs = memory_of(device).slabs;
  std::byte* data = slabs.take(nbytes);
  if (data == nullptr) {
    data = allocate_or_reclaim(nbytes, "device", [&] {
      if (std::byte* cached = slabs.take(nbytes)) return cached;
      const device_scope scope{device};
      const std::size_t slab_bytes = slabs.slab_bytes_for(nbytes);
      CUdeviceptr address = 0;
      const CUresult code = cu().MemAlloc.raw(&address, slab_bytes);
      std::byte* base = address_or_null(code, cu().MemAlloc.name, address);
      if (base != nullptr) slabs.add(base, slab_bytes, nbytes);
      return base;
    });
  }
  return lend(slabs, data, nbytes);
}

void free_to_pool(std::byte* data, std::size_t nbytes, int device) noexcept {
  destroy_relaxed([&](const driver_api& api) {
    const context_scope current{primary_context(device)};
    api.MemFree(CUdeviceptr{address_of(data)});  // For pool memory, it does not synchronise.
  });
  pool_bytes_in_use -= nbytes;
}

device_block from_pool(std::size_t nbytes, CUmemoryPool pool, const stream_scope& stream) {
  const int device = stream.device();
  std::byte* data = allocate_or_reclaim(nbytes, "device", [&] {
    CUdeviceptr address = 0;
    const auto& allocate = cu().MemAllocFromPoolAsync;
    const CUresult code = allocate.raw(&address, nbytes, pool, stream.handle());
    return address_or_null(code, allocate.name, address);
  });
  pool_bytes_in_use += nbytes;
  return {{data, [=](std::byte* unused) { free_to_pool(unused, nbytes, device); }}, device};
}

}  // namespace

void trim_device_memory() {
  for (int device = 0; device < cu().info.device_count; ++device) {
    auto& memory = memory_of(device);
    CUmemoryPool pool = memory.pool_if_made();
    if (pool == nullptr && memory.slabs.capacity_bytes() == 0) continue;
    const device_scope scope{device};
    free_unused(memory.slabs, [](std::byte* base) { return cu().MemFree.raw(address_of(base)); });
    if (pool != nullptr) cu().MemPoolTrimTo(pool, std::size_t{0});
  }
}

std::size_t device_bytes_in_use() noexcept {
  std::size_t total = pool_bytes_in_use;
  if (cu_if_usable() == nullptr) return total;
  for (const auto& memory : immortal<all_devices>()) total += memory.slabs.taken_bytes();
  return total;
}

void set_pool_access(int device, int peer, bool allowed) {
  CUmemoryPool pool = memory_of(peer).pool(peer);
  if (pool == nullptr) return;
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = device;
  access.flags = allowed ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
  cu().MemPoolSetAccess(pool, &access, std::size_t{1});
}

}  // namespace detail

device_block allocate_device(std::size_t nbytes, stream_ref stream,
                             std::optional<int> device_hint) {
  using namespace detail;
  const stream_scope scope{stream, device_hint};
  const int device = scope.device();
  if (nbytes == 0) return {{}, device};
  // A captured pool allocation would become part of the graph, and fail its second launch.
  const bool pooled = nbytes > largest_from_slabs && !scope.capturing();
  CUmemoryPool pool = pooled ? memory_of(device).pool(device) : nullptr;
  if (pool == nullptr) return {from_slabs(nbytes, device), device};
  guard allocation{scope, {}};  // The memory may not be freed before the stream has allocated it.
  device_block block = from_pool(nbytes, pool, scope);
  allocation.also_hold(block.data);
  block.ready = allocation.commit(false);
  return block;
}

device_block try_allocate_device(std::size_t nbytes, int device) {
  using namespace detail;
  check_device(device);
  arena& slabs = memory_of(device).slabs;
  std::byte* data = nbytes > 0 && nbytes <= largest_from_slabs ? slabs.take(nbytes) : nullptr;
  return {data != nullptr ? lend(slabs, data, nbytes) : nullptr, device};
}

}  // namespace streamcopy
