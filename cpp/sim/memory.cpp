#include "world.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace sim {

std::shared_ptr<allocation> find_allocation(CUdeviceptr address) {
  const auto after = world().allocations.upper_bound(address);
  if (after == world().allocations.begin()) return nullptr;
  const auto& found = std::prev(after)->second;
  return address - found->address < found->nbytes ? found : nullptr;
}

char* map_pages(allocation& owner, int protection) {
  const std::size_t nbytes = owner.nbytes + 4096;  // Room for an alias's offset in its page.
  void* base =
      mmap(nullptr, nbytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(base != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  owner.mappings.emplace_back(base, [nbytes](void* unused) { munmap(unused, nbytes); });
  return static_cast<char*>(base);
}

void charge(memory_kind kind, long long nbytes) {
  const bool pinned = kind == memory_kind::pinned;
  auto& used = world().knob(pinned ? "pinned_bytes" : "device_bytes");
  require(nbytes <= 0 || nbytes <= world().knob(pinned ? "pinned_limit" : "device_limit") - used,
          CUDA_ERROR_OUT_OF_MEMORY);
  used += nbytes;
}

bool reaches(const context& user, const allocation& range) {
  if (range.mapped) return range.readers.contains(user.device);
  if (range.kind >= memory_kind::managed || range.device == user.device) return true;
  return range.kind == memory_kind::pooled
             ? world().contexts.at(range.device).pool_readers.contains(user.device)
             : user.peers.contains(range.device);
}

namespace {

std::shared_ptr<allocation> allocate(memory_kind kind, std::size_t nbytes, int device) {
  unsafe_during_capture();
  require(nbytes > 0);
  require(std::in_range<long long>(nbytes), CUDA_ERROR_OUT_OF_MEMORY);
  if (kind == memory_kind::pooled) {  // A pool keeps what it has reserved until it is trimmed.
    context& pool = world().contexts.at(device);
    const std::size_t reserved = std::max(pool.pool_reserved_bytes, pool.pool_used_bytes + nbytes);
    charge(kind, static_cast<long long>(reserved - pool.pool_reserved_bytes));
    pool.pool_reserved_bytes = reserved;
    pool.pool_used_bytes += nbytes;
  } else {
    charge(kind, static_cast<long long>(nbytes));
  }
  auto made = std::make_shared<allocation>();
  made->kind = kind;
  made->nbytes = nbytes;
  made->device = device;
  made->backing = map_pages(*made, PROT_READ | PROT_WRITE);
  std::memset(made->backing, 0xcd, std::min<std::size_t>(nbytes, 1 << 16));  // Not zeroed by CUDA.
  const bool hidden = kind == memory_kind::device || kind == memory_kind::pooled;
  made->address =
      reinterpret_cast<CUdeviceptr>(hidden ? map_pages(*made, PROT_NONE) : made->backing);
  made->device_address = made->address;
  return world().allocations[made->address] = made;
}

CUresult release(CUdeviceptr address, bool pinned) {
  unsafe_during_capture();
  const auto found = find_allocation(address);
  require(found && found->address == address && (found->kind == memory_kind::pinned) == pinned &&
          !found->mapped);
  if (found->kind == memory_kind::pooled) {
    world().contexts.at(found->device).pool_used_bytes -= found->nbytes;
  } else {
    drain_all();
    charge(found->kind, -static_cast<long long>(found->nbytes));
  }
  if (!found->live) violation("pool memory was freed before its stream had allocated it");
  found->live = false;
  world().allocations.erase(address);
  return CUDA_SUCCESS;
}

CUresult MemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  current_context();
  *total_bytes = static_cast<size_t>(world().knob("device_limit"));
  *free_bytes =
      *total_bytes - std::min(*total_bytes, static_cast<size_t>(world().knob("device_bytes")));
  return CUDA_SUCCESS;
}

CUresult MemAlloc(CUdeviceptr* address, size_t nbytes) {
  *address = allocate(memory_kind::device, nbytes, current_context().device)->address;
  return CUDA_SUCCESS;
}

CUresult MemAllocManaged(CUdeviceptr* address, size_t nbytes, unsigned) {
  *address = allocate(memory_kind::managed, nbytes, current_context().device)->address;
  return CUDA_SUCCESS;
}

CUresult MemHostAlloc(void** address, size_t nbytes, unsigned) {
  *address = allocate(memory_kind::pinned, nbytes, current_context().device)->backing;
  return CUDA_SUCCESS;
}

CUresult MemFree(CUdeviceptr address) { return release(address, false); }

CUresult MemFreeHost(void* address) {
  return release(reinterpret_cast<CUdeviceptr>(address), true);
}

// A pool is only its device, so the handle is that device's context.
CUresult MemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  unsafe_during_capture();
  *pool = reinterpret_cast<CUmemoryPool>(&world().contexts.at(properties->location.id));
  return CUDA_SUCCESS;
}

CUresult MemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute, void*) {
  require(pool != nullptr);
  return CUDA_SUCCESS;
}

CUresult MemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* access, size_t count) {
  require(pool != nullptr && count == 1);
  auto& readers = reinterpret_cast<context*>(pool)->pool_readers;
  readers.insert(access->location.id);
  if (access->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE) readers.erase(access->location.id);
  log_call("cuMemPoolSetAccess", 0, access->flags);
  return CUDA_SUCCESS;
}

CUresult MemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  require(pool != nullptr && attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
  *static_cast<cuuint64_t*>(value) = reinterpret_cast<context*>(pool)->pool_reserved_bytes;
  return CUDA_SUCCESS;
}

CUresult MemPoolTrimTo(CUmemoryPool handle, size_t keep_bytes) {
  unsafe_during_capture();
  require(handle != nullptr);
  context& pool = *reinterpret_cast<context*>(handle);
  const size_t kept = std::clamp(keep_bytes, pool.pool_used_bytes, pool.pool_reserved_bytes);
  charge(memory_kind::pooled, -static_cast<long long>(pool.pool_reserved_bytes - kept));
  pool.pool_reserved_bytes = kept;
  return CUDA_SUCCESS;
}

CUresult MemAllocFromPoolAsync(CUdeviceptr* address, size_t nbytes, CUmemoryPool pool,
                               CUstream handle) {
  stream& target = find_stream(handle);
  if (target.capturing) violation("a captured allocation would fail the graph's second launch");
  const auto made = allocate(memory_kind::pooled, nbytes, reinterpret_cast<context*>(pool)->device);
  made->live = false;
  enqueue(target, {.ready = [made] { return made->live = true; }});
  *address = made->address;
  return CUDA_SUCCESS;
}

void answer(const allocation* found, CUpointer_attribute attribute, void* into,
            CUdeviceptr address) {
  const allocation nothing{};
  const allocation& range = found != nullptr ? *found : nothing;
  const auto is = [&](memory_kind kind) { return found != nullptr && range.kind == kind; };
  const auto put = [into](auto value) { std::memcpy(into, &value, sizeof value); };
  const bool host = range.kind >= memory_kind::pinned;
  const unsigned type = host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  const bool mapped = found != nullptr && (!host || this_thread().depth > 0);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: put(found != nullptr ? type : 0U); break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: put(is(memory_kind::managed)); break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: put(found != nullptr ? range.device : -2); break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: put(range.address); break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: put(range.nbytes); break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      put(mapped ? range.device_address + (address - range.address) : 0);
      break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      put(is(memory_kind::pooled) ? range.address : 0);
      break;
    default: require(false);
  }
}

CUresult PointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                              CUdeviceptr address) {
  log_call("cuPointerGetAttributes", 0);
  const auto found = find_allocation(address);
  for (unsigned i = 0; i < count; ++i) answer(found.get(), attributes[i], answers[i], address);
  return CUDA_SUCCESS;
}

}  // namespace

symbols memory_symbols() {
  return {SIM_SYMBOL(MemGetInfo, 3020),
          SIM_SYMBOL(MemAlloc, 3020),
          SIM_SYMBOL(MemAllocManaged, 6000),
          SIM_SYMBOL(MemHostAlloc, 2020),
          SIM_SYMBOL(MemFree, 3020),
          SIM_SYMBOL(MemFreeHost, 2000),
          SIM_SYMBOL(MemPoolCreate, 11020),
          SIM_SYMBOL(MemPoolSetAttribute, 11020),
          SIM_SYMBOL(MemPoolSetAccess, 11020),
          SIM_SYMBOL(MemPoolGetAttribute, 11020),
          SIM_SYMBOL(MemPoolTrimTo, 11020),
          SIM_SYMBOL(MemAllocFromPoolAsync, 11020),
          SIM_HOST_SYMBOL(PointerGetAttributes, 7000)};
}

}  // namespace sim
