#include "world.hpp"

#include <algorithm>

namespace sim {
namespace {

std::shared_ptr<stream> make_stream(bool legacy, bool blocking) {
  auto made = std::make_shared<stream>();
  made->owner = &current_context();
  made->id = world().next_id++;
  made->legacy = legacy;
  made->blocking = blocking;
  return made;
}

}  // namespace

stream& find_stream(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    const bool legacy = handle != CU_STREAM_PER_THREAD;
    auto& slot = world().default_streams[{&current_context(), legacy ? 0 : this_thread().serial}];
    if (!slot) slot = make_stream(legacy, !legacy);
    return *slot;
  }
  const auto found = world().streams.find(handle);
  if (found == world().streams.end() || !found->second) {
    violation("a destroyed or invented stream handle was used");
    throw refusal{CUDA_ERROR_INVALID_HANDLE};
  }
  return *found->second;
}

void refuse_if_capturing(stream& target) {
  if (!target.capturing) return;
  target.capturing->invalidated = true;
  throw refusal{CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED};
}

namespace {

event& from_handle(CUevent handle) {
  require(handle != nullptr, CUDA_ERROR_INVALID_HANDLE);
  return *reinterpret_cast<event*>(handle);
}

CUresult StreamCreate(CUstream* handle, unsigned flags) {
  auto made = make_stream(false, (flags & CU_STREAM_NON_BLOCKING) == 0);
  auto& streams = world().streams;
  // Handles are reused at once, to catch code that takes one for an identity.
  const auto vacant = std::ranges::find_if(streams, [](const auto& each) { return !each.second; });
  *handle = vacant != streams.end() ? vacant->first : reinterpret_cast<CUstream>(new std::uint64_t);
  streams[*handle] = std::move(made);
  ++world().knob("streams");
  return CUDA_SUCCESS;
}

CUresult StreamCreateWithPriority(CUstream* handle, unsigned flags, int priority) {
  StreamCreate(handle, flags);
  find_stream(*handle).priority = std::clamp(priority, -5, 0);
  return CUDA_SUCCESS;
}

CUresult StreamGetPriority(CUstream handle, int* priority) {
  *priority = find_stream(handle).priority;
  return CUDA_SUCCESS;
}

CUresult StreamDestroy(CUstream handle) {
  find_stream(handle);
  require(world().streams.contains(handle), CUDA_ERROR_INVALID_HANDLE);
  world().streams[handle].reset();
  --world().knob("streams");
  return CUDA_SUCCESS;
}

CUresult both_contexts(CUstream handle, CUcontext* owner, CUgreenCtx* green) {
  const stream& target = find_stream(handle);
  require(!target.capturing || !target.capturing->invalidated,
          CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  context* primary = target.owner->primary;
  *owner = reinterpret_cast<CUcontext>(primary != nullptr ? primary : target.owner);
  *green = reinterpret_cast<CUgreenCtx>(primary != nullptr ? target.owner : nullptr);
  return CUDA_SUCCESS;
}

CUresult StreamGetCtx(CUstream handle, CUcontext* owner) {
  CUgreenCtx green = nullptr;
  both_contexts(handle, owner, &green);
  if (green == nullptr) return CUDA_SUCCESS;
  *owner = reinterpret_cast<CUcontext>(green);
  return world().version >= 13000 ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult StreamGetId(CUstream handle, unsigned long long* id) {
  stream& target = find_stream(handle);
  refuse_if_capturing(target);
  *id = target.id;
  return CUDA_SUCCESS;
}

CUresult StreamQuery(CUstream handle) {
  stream& target = find_stream(handle);
  refuse_if_capturing(target);
  unsafe_during_capture();
  return target.queue.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult StreamSynchronize(CUstream handle) {
  static_cast<void>(StreamQuery(handle));
  drain(find_stream(handle));
  return CUDA_SUCCESS;
}

CUresult StreamWaitEvent(CUstream handle, CUevent event_handle, unsigned) {
  stream& target = find_stream(handle);
  const event& awaited = from_handle(event_handle);
  const auto theirs = awaited.captured_in.lock();
  if (target.capturing && target.capturing != theirs) {
    target.capturing->invalidated = true;
    return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  }
  if (theirs && !target.capturing) {
    require(!target.legacy, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    target.capturing = theirs;
    theirs->members.push_back(target.shared_from_this());
  } else if (!theirs && awaited.last) {
    enqueue(target, {.awaits = awaited.last});
  }
  log_call("cuStreamWaitEvent", 0);
  return CUDA_SUCCESS;
}

CUresult EventCreate(CUevent* handle, unsigned flags) {
  *handle = reinterpret_cast<CUevent>(
      new event{&current_context(), (flags & CU_EVENT_DISABLE_TIMING) == 0, {}, {}});
  ++world().knob("events");
  return CUDA_SUCCESS;
}

CUresult EventDestroy(CUevent handle) {
  delete &from_handle(handle);
  --world().knob("events");
  return CUDA_SUCCESS;
}

CUresult EventRecord(CUevent handle, CUstream stream_handle) {
  stream& target = find_stream(stream_handle);
  event& recorded = from_handle(handle);
  require(recorded.owner == target.owner, CUDA_ERROR_INVALID_HANDLE);
  log_call("cuEventRecord", this_thread().serial);
  const auto point = target.capturing ? nullptr : std::make_shared<marker>();
  if (point) enqueue(target, {.signals = point});
  recorded.last = point;
  recorded.captured_in = target.capturing;
  return CUDA_SUCCESS;
}

CUresult EventQuery(CUevent handle) {
  const event& queried = from_handle(handle);
  if (const auto theirs = queried.captured_in.lock()) {
    theirs->invalidated = true;
    return CUDA_ERROR_CAPTURED_EVENT;
  }
  unsafe_during_capture();
  return !queried.last || queried.last->passed ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult EventElapsedTime(float* elapsed_ms, CUevent start, CUevent stop) {
  const auto time_ns = [](const event& each) {
    require(each.timed && each.last, CUDA_ERROR_INVALID_HANDLE);
    require(each.last->passed, CUDA_ERROR_NOT_READY);
    return each.last->time_ns;
  };
  *elapsed_ms =
      static_cast<float>((time_ns(from_handle(stop)) - time_ns(from_handle(start))) / 1e6);
  return CUDA_SUCCESS;
}

}  // namespace

symbols stream_symbols() {
  const PFN_cuStreamGetCtx_v12050 newer = entry<both_contexts, false>::call;
  return {{"cuStreamGetCtx", 12050, reinterpret_cast<void*>(newer)},
          SIM_SYMBOL(StreamCreate, 2000),
          SIM_SYMBOL(StreamCreateWithPriority, 5050),
          SIM_HOST_SYMBOL(StreamGetPriority, 5050),
          SIM_SYMBOL(StreamDestroy, 4000),
          SIM_HOST_SYMBOL(StreamGetCtx, 9020),
          SIM_HOST_SYMBOL(StreamGetId, 12000),
          SIM_SYMBOL(StreamQuery, 2000),
          SIM_SYMBOL(StreamSynchronize, 2000),
          SIM_SYMBOL(StreamWaitEvent, 3020),
          SIM_SYMBOL(EventCreate, 2000),
          SIM_SYMBOL(EventDestroy, 4000),
          SIM_SYMBOL(EventRecord, 2000),
          SIM_SYMBOL(EventQuery, 2000),
          SIM_SYMBOL(EventElapsedTime, 2000)};
}

}  // namespace sim
