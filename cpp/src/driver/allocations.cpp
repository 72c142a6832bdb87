#include "driver/allocations.hpp"

#include "driver/api.hpp"
#include "driver/devices.hpp"

#include <limits>
#include <span>
#include <vector>

namespace streamcopy::detail {
namespace {

std::byte* address_or_null(driver_result result, const auto& address) {
  if (result.code == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  require(result);
  return reinterpret_cast<std::byte*>(address);
}

CUmemAccessDesc access_from(CUmemLocation location, bool allowed = true) {
  return {location, allowed ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE};
}

CUmemLocation location_of(CUmemLocationType type, int id) {
  CUmemLocation location{};
  location.type = type;
  location.id = id;
  return location;
}

CUmemLocation on_device(int device) { return location_of(CU_MEM_LOCATION_TYPE_DEVICE, device); }

/// Undoes its own steps if one fails. An empty result leaves it to the plain call, which also
/// serves where a container or a driver refuses these.
raw_memory try_to_map(std::size_t nbytes, CUmemLocation where,
                      std::span<const CUmemAccessDesc> access) {
  const auto& api = cu();
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = where;
  std::size_t step = 0;
  if (api.MemGetAllocationGranularity.raw(&step, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM)) {
    return {};
  }
  nbytes = round_up(nbytes, step);
  CUmemGenericAllocationHandle pages{};
  if (api.MemCreate.raw(&pages, nbytes, &properties, 0)) return {};
  CUdeviceptr address = 0;
  const bool reserved = api.MemAddressReserve.raw(&address, nbytes, 0, 0, 0) == CUDA_SUCCESS;
  const bool mapped = reserved && api.MemMap.raw(address, nbytes, 0, pages, 0) == CUDA_SUCCESS;
  api.MemRelease.raw(pages);  // They last as long as the mapping.
  if (mapped && !api.MemSetAccess.raw(address, nbytes, access.data(), access.size())) {
    return {reinterpret_cast<std::byte*>(address), nbytes, true};
  }
  if (mapped) api.MemUnmap.raw(address, nbytes);
  if (reserved) api.MemAddressFree.raw(address, nbytes);
  return {};
}

void unmap(const raw_memory& memory) {
  cu().MemUnmap(CUdeviceptr{address_of(memory.base)}, memory.nbytes);
  cu().MemAddressFree.raw(address_of(memory.base), memory.nbytes);
}

}  // namespace

int device_for_host_memory() {
  return current_context() != nullptr ? current_device() : first_device_in_use();
}

raw_memory allocate_host(std::size_t nbytes) {
  const device_scope scope{device_for_host_memory()};
  void* base = nullptr;
  constexpr unsigned flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
  return {address_or_null(cu().MemHostAlloc.attempt(&base, nbytes, flags), base), nbytes};
}

raw_memory map_host(std::size_t nbytes) {
  const int nearest = device_for_host_memory();
  const auto node = location_of(CU_MEM_LOCATION_TYPE_HOST_NUMA, traits_of(nearest).host_node());
  std::vector access{access_from(node)};
  for (int device = 0; device < driver().device_count; ++device) {
    if (!traits_of(device).maps_host_memory) return allocate_host(nbytes);
    access.push_back(access_from(on_device(device)));
  }
  const device_scope scope{nearest};
  const raw_memory mapped = try_to_map(nbytes, node, access);
  return mapped.base != nullptr ? mapped : allocate_host(nbytes);
}

void free_host(const raw_memory& memory) {
  const device_scope scope{device_for_host_memory()};
  memory.mapped ? unmap(memory) : cu().MemFreeHost(memory.base);
}

raw_memory map_device(std::size_t nbytes, int device) {
  const device_scope scope{device};
  if (traits_of(device).maps_device_memory) {
    const auto access = access_from(on_device(device));
    const raw_memory mapped = try_to_map(nbytes, on_device(device), {&access, 1});
    if (mapped.base != nullptr) return mapped;
  }
  CUdeviceptr address = 0;
  return {address_or_null(cu().MemAlloc.attempt(&address, nbytes), address), nbytes};
}

void free_device(const raw_memory& memory, int device) {
  const device_scope scope{device};
  memory.mapped ? unmap(memory) : cu().MemFree(CUdeviceptr{address_of(memory.base)});
}

void set_access(const raw_memory& memory, int device, bool allowed) {
  if (!memory.mapped) return;
  const relaxed_mode relaxed;
  const auto access = access_from(on_device(device), allowed);
  cu().MemSetAccess(CUdeviceptr{address_of(memory.base)}, memory.nbytes, &access, std::size_t{1});
}

void drain_device(int device) {
  const device_scope scope{device};
  cu().CtxSynchronize();
}

driver_pool::driver_pool(int device) : device_{device} {
  const device_scope scope{device};
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = on_device(device);
  cu().MemPoolCreate(&handle_, &properties);
  cuuint64_t keep_bytes = std::numeric_limits<cuuint64_t>::max();
  cu().MemPoolSetAttribute(handle_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_bytes);
}

std::byte* driver_pool::allocate(std::size_t nbytes, CUstream stream) {
  const relaxed_mode relaxed;
  CUdeviceptr address = 0;
  const auto result = cu().MemAllocFromPoolAsync.attempt(&address, nbytes, handle_, stream);
  return address_or_null(result, address);
}

void driver_pool::free(std::byte* data) {
  const context_scope current{primary_context(device_)};
  cu().MemFree(CUdeviceptr{address_of(data)});
}

std::size_t driver_pool::reserved_bytes() {
  const device_scope scope{device_};
  cuuint64_t nbytes = 0;
  cu().MemPoolGetAttribute(handle_, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &nbytes);
  return nbytes;
}

void driver_pool::trim_to(std::size_t keep_bytes) {
  const device_scope scope{device_};
  cu().MemPoolTrimTo(handle_, keep_bytes);
}

void driver_pool::set_access(int device, bool allowed) {
  const relaxed_mode relaxed;
  const auto access = access_from(on_device(device), allowed);
  cu().MemPoolSetAccess(handle_, &access, std::size_t{1});
}

}  // namespace streamcopy::detail
