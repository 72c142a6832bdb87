#include "world.hpp"

#include <sys/mman.h>

#include <fstream>
#include <sstream>

namespace sim {
namespace {

/// Linux pins for writing only what is writable, and is no shared mapping of a file on disk.
bool can_pin(CUdeviceptr address, CUdeviceptr end, bool for_writing) {
  std::ifstream maps{"/proc/self/maps"};
  for (std::string line; address < end && std::getline(maps, line);) {
    CUdeviceptr first = 0;
    CUdeviceptr last = 0;
    char dash = 0;
    std::string rights;
    std::string skipped;
    std::string path;
    std::istringstream{line} >> std::hex >> first >> dash >> last >> rights >> skipped >> skipped >>
        skipped >> path;
    if (last <= address) continue;
    const bool on_disk =
        rights[3] == 's' && !path.starts_with("/dev/") && !path.starts_with("/memfd");
    if (first > address || rights[0] != 'r' || (for_writing && (rights[1] != 'w' || on_disk)))
      break;
    address = last;
  }
  return address >= end;
}

CUresult MemHostRegister(void* pointer, size_t nbytes, unsigned flags) {
  unsafe_during_capture();
  auto& all = world().allocations;
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  const auto here = find_allocation(address);
  require(nbytes > 0 && (!here || here->kind == memory_kind::registered));
  require(!here && all.lower_bound(address) == all.lower_bound(address + nbytes),
          CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  allocation range{memory_kind::registered,  address, nbytes, static_cast<char*>(pointer),
                   current_context().device, address};
  range.read_only = (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
  require(!range.read_only ||
              world().attributes[CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED] != 0,
          CUDA_ERROR_NOT_SUPPORTED);
  require(can_pin(address, address + nbytes, !range.read_only));
  charge(memory_kind::pinned, static_cast<long long>(nbytes));
  world().knob("registered_bytes") += static_cast<long long>(nbytes);
  if (world().attributes[CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM] == 0) {
    range.device_address =
        reinterpret_cast<CUdeviceptr>(map_pages(range, PROT_NONE)) + (address % 4096);
    const auto alias = all[range.device_address] = std::make_shared<allocation>(range);
    alias->kind = memory_kind::alias;
    alias->address = range.device_address;
  }
  all[address] = std::make_shared<allocation>(range);
  return CUDA_SUCCESS;
}

CUresult MemHostUnregister(void* pointer) {
  unsafe_during_capture();
  const auto found = find_allocation(reinterpret_cast<CUdeviceptr>(pointer));
  require(found && found->kind == memory_kind::registered, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  drain_all();
  charge(memory_kind::pinned, -static_cast<long long>(found->nbytes));
  world().knob("registered_bytes") -= static_cast<long long>(found->nbytes);
  found->live = false;
  world().allocations.erase(found->address);
  world().allocations.erase(found->device_address);
  return CUDA_SUCCESS;
}

}  // namespace

symbols registration_symbols() {
  return {SIM_SYMBOL(MemHostRegister, 6050), SIM_SYMBOL(MemHostUnregister, 4000)};
}

}  // namespace sim
