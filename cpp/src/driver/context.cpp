#include "driver/context.hpp"

#include "driver/api.hpp"
#include "support/message.hpp"

#include <algorithm>
#include <array>
#include <atomic>

namespace streamcopy::detail {
namespace {

constexpr int most_devices = 128;
std::array<std::atomic<CUcontext>, most_devices> primaries{};
std::atomic<int> first_device{-1};

// A call that only restores the thread's state has nobody to report a failure to, so it retries.
template <class Call>
void restore(Call call) noexcept {
  if (call() != CUDA_SUCCESS) call();
}

CUcontext default_context(std::optional<int> device) {
  CUcontext context = current_context();
  if (context == nullptr) return primary_context(device.value_or(0));
  if (!device || cu().info.device_count == 1) return context;
  return current_device() == *device ? context : primary_context(*device);
}

}  // namespace

void check_device(int device) {
  const int count = cu().info.device_count;
  if (device < 0 || device >= count || device >= most_devices) {
    refuse("device ", device, " does not exist; the devices are 0 to ", count - 1);
  }
}

CUcontext primary_context(int device) {
  check_device(device);
  CUcontext context = primaries[device];
  if (context == nullptr) {
    const relaxed_mode relaxed;
    cu().DevicePrimaryCtxRetain(&context, device);
    primaries[device] = context;
    int none = -1;
    first_device.compare_exchange_strong(none, device);
  }
  return context;
}

bool is_primary(CUcontext context) noexcept {
  return std::ranges::any_of(primaries, [&](const auto& each) { return each == context; });
}

int first_device_in_use() noexcept { return std::max(first_device.load(), 0); }

relaxed_mode::relaxed_mode() : api_{cu()} {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  api_.ThreadExchangeStreamCaptureMode(&mode);
  other_ = mode;
}

relaxed_mode::~relaxed_mode() {
  auto mode = static_cast<CUstreamCaptureMode>(other_);
  restore([&] { return api_.ThreadExchangeStreamCaptureMode.raw(&mode); });
}

context_scope::context_scope(CUcontext wanted) : api_{cu()} {
  CUcontext current = current_context();
  if (current == wanted) return;
  if (current == nullptr && wanted == primaries[0].load()) {
    // It stays, as after any CUDA runtime call. Another device's would change `cudaGetDevice`.
    api_.CtxSetCurrent(wanted);
    return;
  }
  api_.CtxPushCurrent(wanted);
  pushed_ = true;
}

context_scope::~context_scope() {
  CUcontext popped = nullptr;
  if (pushed_) restore([&] { return api_.CtxPopCurrent.raw(&popped); });
}

CUcontext context_of(stream_ref stream, std::optional<int> device) {
  CUcontext context = nullptr;
  if (stream.is_default()) {
    context = default_context(device);
    if (!stream.is_legacy()) drain_at_thread_exit(context);
  } else if (const auto& api = cu(); api.StreamGetContexts.raw != nullptr) {
    CUgreenCtx green = nullptr;
    api.StreamGetContexts(stream.get(), &context, &green);
    if (green != nullptr) api.CtxFromGreenCtx(&context, green);  // Its events must be made there.
  } else {
    api.StreamGetCtx(stream.get(), &context);
  }
  return context;
}

bool query_capture(CUstream stream) {
  CUstreamCaptureStatus state{};
  const driver_result result = cu().StreamIsCapturing.attempt(stream, &state);
  if (result.code == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
    fail(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, result.call,
         "the legacy default stream cannot be used while a blocking stream captures; pass that "
         "stream or a non-blocking one");
  }
  require(result);
  if (state == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
    fail(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, result.call);
  }
  return state == CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

bool touches_capture(CUstream stream) {
  CUstreamCaptureStatus state{};
  const driver_result result = cu().StreamIsCapturing.attempt(stream, &state);
  if (result.code == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  require(result);
  return state != CU_STREAM_CAPTURE_STATUS_NONE;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  cu().CtxGetCurrent(&context);
  return context;
}

std::uint64_t id_of(CUcontext context) {
  unsigned long long id = 0;
  cu().CtxGetId(context, &id);
  return id;
}

std::uint64_t id_of(CUstream stream) {
  unsigned long long id = 0;
  cu().StreamGetId(stream, &id);
  return id;
}

std::uint64_t capture_id_of(CUstream stream) {
  CUstreamCaptureStatus state{};
  cuuint64_t id = 0;
  cu().StreamGetCaptureInfo(stream, &state, &id, nullptr, nullptr, nullptr);
  return id;
}

}  // namespace streamcopy::detail
