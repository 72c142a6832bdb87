#include "world.hpp"

#include <sys/mman.h>

#include <cstring>
#include <span>

// The virtual memory calls, for one mapping of one handle in each reservation. Unmapping waits for
// nothing, so work that still needs the memory is a violation.
namespace sim {
namespace {

constexpr std::size_t granularity = std::size_t{2} << 20;

/// Counted against its limit while a handle or a mapping has it.
struct physical_memory {
  memory_kind kind;
  int device;
  long long nbytes;

  physical_memory(memory_kind of, int on, long long size) : kind{of}, device{on}, nbytes{size} {
    charge(kind, nbytes);
  }
  ~physical_memory() {
    world().knob(kind == memory_kind::pinned ? "pinned_bytes" : "device_bytes") -= nbytes;
  }
};

struct reservation {
  allocation addresses;
  std::shared_ptr<physical_memory> mapped;
};

std::map<CUdeviceptr, reservation>& reservations() {
  static auto* const all = new std::map<CUdeviceptr, reservation>;
  return *all;
}

reservation& find_reservation(CUdeviceptr address, size_t nbytes) {
  const auto found = reservations().find(address);
  require(found != reservations().end() && found->second.addresses.nbytes == nbytes);
  return found->second;
}

std::shared_ptr<physical_memory>* from_handle(CUmemGenericAllocationHandle handle) {
  return reinterpret_cast<std::shared_ptr<physical_memory>*>(handle);
}

CUresult MemGetAllocationGranularity(size_t* step, const CUmemAllocationProp*,
                                     CUmemAllocationGranularity_flags) {
  *step = granularity;
  return CUDA_SUCCESS;
}

CUresult MemCreate(CUmemGenericAllocationHandle* handle, size_t nbytes,
                   const CUmemAllocationProp* properties, unsigned long long) {
  unsafe_during_capture();
  require(nbytes > 0 && nbytes % granularity == 0);
  const bool on_device = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  if (!on_device) world().knob("host_nodes") |= 1LL << properties->location.id;
  auto made = std::make_shared<physical_memory>(
      on_device ? memory_kind::device : memory_kind::pinned,
      on_device ? properties->location.id : 0, static_cast<long long>(nbytes));
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new std::shared_ptr{std::move(made)});
  return CUDA_SUCCESS;
}

CUresult MemRelease(CUmemGenericAllocationHandle handle) {
  delete from_handle(handle);
  return CUDA_SUCCESS;
}

CUresult MemAddressReserve(CUdeviceptr* address, size_t nbytes, size_t, CUdeviceptr,
                           unsigned long long) {
  allocation addresses{.nbytes = nbytes};
  *address = addresses.address = reinterpret_cast<CUdeviceptr>(map_pages(addresses, PROT_NONE));
  reservations()[*address] = {std::move(addresses), {}};
  return CUDA_SUCCESS;
}

CUresult MemAddressFree(CUdeviceptr address, size_t nbytes) {
  require(!find_reservation(address, nbytes).mapped);
  reservations().erase(address);
  return CUDA_SUCCESS;
}

CUresult MemMap(CUdeviceptr address, size_t nbytes, size_t offset,
                CUmemGenericAllocationHandle handle, unsigned long long) {
  reservation& place = find_reservation(address, nbytes);
  require(offset == 0 && !place.mapped);
  place.mapped = *from_handle(handle);
  auto made = std::make_shared<allocation>(place.addresses);
  made->kind = place.mapped->kind;
  made->device = place.mapped->device;
  made->device_address = address;
  made->mapped = true;
  if (made->kind == memory_kind::pinned) {
    made->backing = reinterpret_cast<char*>(address);
    mprotect(made->backing, nbytes, PROT_READ | PROT_WRITE);
  } else {
    made->backing = map_pages(*made, PROT_READ | PROT_WRITE);
  }
  std::memset(made->backing, 0xcd, 1 << 16);
  world().allocations[address] = std::move(made);
  return CUDA_SUCCESS;
}

CUresult MemUnmap(CUdeviceptr address, size_t nbytes) {
  unsafe_during_capture();
  require(std::exchange(find_reservation(address, nbytes).mapped, nullptr) != nullptr);
  world().allocations.extract(address).mapped()->live = false;
  return CUDA_SUCCESS;
}

CUresult MemSetAccess(CUdeviceptr address, size_t nbytes, const CUmemAccessDesc* access,
                      size_t count) {
  require(find_reservation(address, nbytes).mapped != nullptr);
  auto& readers = find_allocation(address)->readers;
  for (const auto& [location, flags] : std::span{access, count}) {
    if (location.type != CU_MEM_LOCATION_TYPE_DEVICE) continue;
    readers.insert(location.id);
    if (flags == CU_MEM_ACCESS_FLAGS_PROT_NONE) readers.erase(location.id);
  }
  return CUDA_SUCCESS;
}

}  // namespace

symbols mapping_symbols() {
  return {SIM_SYMBOL(MemGetAllocationGranularity, 10020),
          SIM_SYMBOL(MemCreate, 10020),
          SIM_SYMBOL(MemRelease, 10020),
          SIM_SYMBOL(MemAddressReserve, 10020),
          SIM_SYMBOL(MemAddressFree, 10020),
          SIM_SYMBOL(MemMap, 10020),
          SIM_SYMBOL(MemUnmap, 10020),
          SIM_SYMBOL(MemSetAccess, 10020)};
}

}  // namespace sim
