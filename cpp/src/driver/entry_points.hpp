#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstdint>

// X(name, version): the driver calls in use. Each is asked for at a fixed version, since newer
// versions change signatures. `name` is only ever pasted or quoted, which keeps the renaming
// macros of cuda.h away from it.
#define STREAMCOPY_ENTRY_POINTS(X)          \
  X(Init, 2000)                             \
  X(DriverGetVersion, 2020)                 \
  X(GetErrorName, 6000)                     \
  X(GetErrorString, 6000)                   \
  X(DeviceGetCount, 2000)                   \
  X(DeviceGetName, 2000)                    \
  X(DeviceGetAttribute, 2000)               \
  X(DeviceCanAccessPeer, 4000)              \
  X(DevicePrimaryCtxRetain, 7000)           \
  X(CtxGetCurrent, 4000)                    \
  X(CtxSetCurrent, 4000)                    \
  X(CtxPushCurrent, 4000)                   \
  X(CtxPopCurrent, 4000)                    \
  X(CtxGetDevice, 2000)                     \
  X(CtxSynchronize, 2000)                   \
  X(CtxGetId, 12000)                        \
  X(CtxEnablePeerAccess, 4000)              \
  X(CtxDisablePeerAccess, 4000)             \
  X(MemGetInfo, 3020)                       \
  X(MemAlloc, 3020)                         \
  X(MemFree, 3020)                          \
  X(MemHostAlloc, 2020)                     \
  X(MemFreeHost, 2000)                      \
  X(MemHostRegister, 6050)                  \
  X(MemHostUnregister, 4000)                \
  X(MemPoolCreate, 11020)                   \
  X(MemPoolSetAttribute, 11020)             \
  X(MemPoolSetAccess, 11020)                \
  X(MemPoolTrimTo, 11020)                   \
  X(MemAllocFromPoolAsync, 11020)           \
  X(MemPoolGetAttribute, 11020)             \
  X(MemGetAllocationGranularity, 10020)     \
  X(MemAddressReserve, 10020)               \
  X(MemAddressFree, 10020)                  \
  X(MemCreate, 10020)                       \
  X(MemRelease, 10020)                      \
  X(MemMap, 10020)                          \
  X(MemUnmap, 10020)                        \
  X(MemSetAccess, 10020)                    \
  X(PointerGetAttributes, 7000)             \
  X(MemcpyAsync, 4000)                      \
  X(MemsetD8Async, 3020)                    \
  X(Memcpy3DAsync, 3020)                    \
  X(MemcpyPeerAsync, 4000)                  \
  X(Memcpy3DPeerAsync, 4000)                \
  X(StreamCreateWithPriority, 5050)         \
  X(StreamGetPriority, 5050)                \
  X(StreamDestroy, 4000)                    \
  X(StreamGetCtx, 9020)                     \
  X(StreamGetId, 12000)                     \
  X(StreamQuery, 2000)                      \
  X(StreamWaitEvent, 3020)                  \
  X(StreamBatchMemOp, 11070)                \
  X(StreamIsCapturing, 10000)               \
  X(StreamGetCaptureInfo, 11030)            \
  X(StreamBeginCapture, 10010)              \
  X(StreamEndCapture, 10000)                \
  X(ThreadExchangeStreamCaptureMode, 10010) \
  X(EventCreate, 2000)                      \
  X(EventRecord, 2000)                      \
  X(EventQuery, 2000)                       \
  X(EventElapsedTime, 2000)                 \
  X(EventDestroy, 4000)                     \
  X(UserObjectCreate, 11030)                \
  X(UserObjectRelease, 11030)               \
  X(GraphRetainUserObject, 11030)           \
  X(GraphInstantiateWithFlags, 11040)       \
  X(GraphLaunch, 10000)                     \
  X(GraphDestroy, 10000)                    \
  X(GraphExecDestroy, 10000)                \
  X(ModuleLoadData, 2000)                   \
  X(ModuleGetFunction, 2000)                \
  X(LaunchKernel, 4000)

namespace streamcopy::detail {

// Declared here because a header has only the versions up to its own.
using batch_call_12080 = CUresult (*)(CUdeviceptr*, CUdeviceptr*, size_t*, size_t,
                                      CUmemcpyAttributes*, size_t*, size_t, size_t*, CUstream);
using batch_call_13000 = CUresult (*)(CUdeviceptr*, CUdeviceptr*, size_t*, size_t,
                                      CUmemcpyAttributes*, size_t*, size_t, CUstream);

/// The atomic reduction of CUDA 13.1, so that a build against older headers still has it.
struct atomic_params {
  static constexpr std::uint32_t operation_code = 8;
  static constexpr int device_attribute = 148;
  static constexpr int first_driver = 13010;
  static constexpr std::uint32_t add = 0, bitwise_and = 5, bitwise_or = 6;
  static constexpr std::uint32_t unsigned_32 = 0x0e, unsigned_64 = 0x16;

  std::uint32_t operation;
  std::uint32_t flags;
  std::uint32_t reduction;
  std::uint32_t data_type;
  CUdeviceptr address;
  std::uint64_t value;
  CUdeviceptr alias;
};
static_assert(sizeof(atomic_params) <= sizeof(CUstreamBatchMemOpParams));

}  // namespace streamcopy::detail
