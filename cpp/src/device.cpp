#include <streamcopy/device.hpp>

#include "lifetime/background.hpp"
#include "memory/pools.hpp"
#include "pieces/kernel.hpp"
#include "staging/pool.hpp"
#include "staging/workers.hpp"
#include "support/message.hpp"

#include <array>

namespace streamcopy {

using namespace detail;

namespace {

void set_peer_access(int device, int peer, bool allowed) {
  const auto& api = cu();
  if (!can_access_peer(device, peer)) {
    if (!allowed) return;
    fail(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, api.CtxEnablePeerAccess.name,
         message("device ", device, " cannot access device ", peer,
                 " directly; copies between them work without peer access"));
  }
  CUcontext theirs = primary_context(peer);
  const device_scope scope{device};
  const CUresult code =
      allowed ? api.CtxEnablePeerAccess.raw(theirs, 0) : api.CtxDisablePeerAccess.raw(theirs);
  if (code != CUDA_SUCCESS && code != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED &&
      code != CUDA_ERROR_PEER_ACCESS_NOT_ENABLED) {
    fail(code, allowed ? api.CtxEnablePeerAccess.name : api.CtxDisablePeerAccess.name);
  }
  set_pool_access(device, peer, allowed);  // Pools ignore the contexts' peer access.
}

}  // namespace

device_info describe_device(int device) {
  const device_scope scope{device};
  device_info info{device_name(device),
                   device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                   device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                   device_attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)};
  cu().MemGetInfo(&info.free_bytes, &info.total_bytes);
  return info;
}

std::string device_name(int device) {
  check_device(device);
  std::array<char, 256> name{};
  cu().DeviceGetName(name.data(), static_cast<int>(name.size()), device);
  return name.data();
}

int current_device() {
  CUcontext context = nullptr;
  CUdevice device = 0;
  cu().CtxGetCurrent(&context);
  if (context != nullptr) cu().CtxGetDevice(&device);
  return device;
}

std::string warm_up(std::optional<int> device) {
  const int chosen = device ? *device : current_device();
  const device_scope primary{chosen};
  const stream_scope scope{stream_ref::from_integer(per_thread_handle), chosen};
  start_background();
  start_workers();
  prepare_staging();
  const char* refusal = why_no_kernel(scope, load_when::needed);
  return refusal != nullptr ? refusal : "";
}

bool can_access_peer(int device, int peer) {
  check_device(device);
  check_device(peer);
  int possible = 0;
  if (device != peer) cu().DeviceCanAccessPeer(&possible, device, peer);
  return possible != 0;
}

void enable_peer_access(int device, int peer) { set_peer_access(device, peer, true); }

void disable_peer_access(int device, int peer) { set_peer_access(device, peer, false); }

}  // namespace streamcopy
