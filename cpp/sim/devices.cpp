#include "world.hpp"

#include <cstdio>
#include <utility>

namespace sim {

context& current_context() {
  const auto& thread = this_thread();
  require(thread.depth > 0, CUDA_ERROR_INVALID_CONTEXT);
  return *thread.stack.at(thread.depth - 1);
}

namespace {

context& device_context(CUdevice device) {
  require(device >= 0 && std::cmp_less(device, world().contexts.size()), CUDA_ERROR_INVALID_DEVICE);
  return world().contexts[static_cast<std::size_t>(device)];
}

context* from_handle(CUcontext handle) { return reinterpret_cast<context*>(handle); }

CUresult Init(unsigned) {
  require(!world().contexts.empty(), CUDA_ERROR_NO_DEVICE);
  start_engine();
  return CUDA_SUCCESS;
}

CUresult DriverGetVersion(int* version) {
  *version = world().version;
  return CUDA_SUCCESS;
}

CUresult DeviceGetCount(int* count) {
  *count = static_cast<int>(world().contexts.size());
  return CUDA_SUCCESS;
}

CUresult DeviceGetName(char* name, int length, CUdevice device) {
  device_context(device);
  std::snprintf(name, static_cast<std::size_t>(length), "Simulated GPU");
  return CUDA_SUCCESS;
}

CUresult DeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  device_context(device);
  require(world().attributes.contains(attribute));
  // Each device has a NUMA node of its own.
  *value = attribute == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID ? device : world().attributes[attribute];
  return CUDA_SUCCESS;
}

CUresult DeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
  *possible =
      &device_context(device) != &device_context(peer) && world().knob("peer_access") != 0 ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult DevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  context& primary = device_context(device);
  if (!std::exchange(primary.retained, true)) world().knob("contexts") |= 1LL << device;
  *handle = reinterpret_cast<CUcontext>(&primary);
  return CUDA_SUCCESS;
}

CUresult CtxSynchronize() {
  for (const auto& each : world().captures) each->invalidated = true;  // In any mode.
  require(world().captures.empty(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  drain_all();
  return CUDA_SUCCESS;
}

CUresult CtxGetCurrent(CUcontext* handle) {
  *handle = this_thread().depth > 0 ? reinterpret_cast<CUcontext>(&current_context()) : nullptr;
  return CUDA_SUCCESS;
}

CUresult CtxPushCurrent(CUcontext handle) {
  require(handle != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  auto& thread = this_thread();
  thread.stack.at(thread.depth++) = from_handle(handle);
  return CUDA_SUCCESS;
}

CUresult CtxPopCurrent(CUcontext* handle) {
  *handle = reinterpret_cast<CUcontext>(&current_context());
  --this_thread().depth;
  return CUDA_SUCCESS;
}

CUresult CtxSetCurrent(CUcontext handle) {
  if (this_thread().depth > 0) --this_thread().depth;
  return handle != nullptr ? CtxPushCurrent(handle) : CUDA_SUCCESS;
}

CUresult CtxGetDevice(CUdevice* device) {
  *device = current_context().device;
  return CUDA_SUCCESS;
}

CUresult CtxGetId(CUcontext handle, unsigned long long* id) {
  *id = reinterpret_cast<std::uintptr_t>(handle != nullptr ? from_handle(handle)
                                                           : &current_context());
  return CUDA_SUCCESS;
}

CUresult CtxEnablePeerAccess(CUcontext peer, unsigned) {
  require(world().knob("peer_access") != 0, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
  const bool added = current_context().peers.insert(from_handle(peer)->device).second;
  return added ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}

CUresult CtxDisablePeerAccess(CUcontext peer) {
  const bool removed = current_context().peers.erase(from_handle(peer)->device) > 0;
  return removed ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
}

// It takes no resource descriptor: the whole device is as good as a part.
CUresult GreenCtxCreate(CUgreenCtx* handle, CUdevResourceDesc, CUdevice device, unsigned) {
  context& made = world().green_contexts.emplace_back(context{device, {}});
  made.primary = &device_context(device);
  *handle = reinterpret_cast<CUgreenCtx>(&made);
  return CUDA_SUCCESS;
}

CUresult CtxFromGreenCtx(CUcontext* handle, CUgreenCtx green) {
  *handle = reinterpret_cast<CUcontext>(green);
  return CUDA_SUCCESS;
}

}  // namespace

symbols device_symbols() {
  return {SIM_HOST_SYMBOL(Init, 2000),
          SIM_HOST_SYMBOL(DriverGetVersion, 2020),
          SIM_HOST_SYMBOL(DeviceGetCount, 2000),
          SIM_HOST_SYMBOL(DeviceGetName, 2000),
          SIM_HOST_SYMBOL(DeviceGetAttribute, 2000),
          SIM_HOST_SYMBOL(DeviceCanAccessPeer, 4000),
          SIM_HOST_SYMBOL(DevicePrimaryCtxRetain, 7000),
          SIM_SYMBOL(CtxSynchronize, 2000),
          SIM_HOST_SYMBOL(CtxGetCurrent, 4000),
          SIM_HOST_SYMBOL(CtxSetCurrent, 4000),
          SIM_HOST_SYMBOL(CtxPushCurrent, 4000),
          SIM_HOST_SYMBOL(CtxPopCurrent, 4000),
          SIM_HOST_SYMBOL(CtxGetDevice, 2000),
          SIM_HOST_SYMBOL(CtxGetId, 12000),
          SIM_HOST_SYMBOL(GreenCtxCreate, 12040),
          SIM_HOST_SYMBOL(CtxFromGreenCtx, 12040),
          SIM_SYMBOL(CtxEnablePeerAccess, 4000),
          SIM_SYMBOL(CtxDisablePeerAccess, 4000)};
}

}  // namespace sim
