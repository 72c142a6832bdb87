#include "world.hpp"

#include <utility>

// A graph is its operations in the order of capture, which is one valid order to run them in.
namespace sim {

void unsafe_during_capture() {
  const auto& thread = this_thread();
  if (thread.mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  bool refused = false;
  for (const auto& each : world().captures) {
    const bool own = each->thread == thread.serial && each->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    const bool global =
        each->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (own || global) refused = each->invalidated = true;
  }
  require(!refused, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

namespace {

using user_object = std::shared_ptr<void>;

CUresult ThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, this_thread().mode);
  return CUDA_SUCCESS;
}

CUresult StreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                              CUgraph* recorded, const CUgraphNode**, size_t*) {
  const stream& target = find_stream(handle);
  for (const auto& each : world().captures) {
    const stream& origin = *each->members.front();
    require(!target.legacy || !origin.blocking || origin.owner != target.owner,
            CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  if (!target.capturing) return CUDA_SUCCESS;
  *status = target.capturing->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                          : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  if (id != nullptr) *id = target.capturing->id;
  if (recorded != nullptr) *recorded = reinterpret_cast<CUgraph>(target.capturing->recorded.get());
  return CUDA_SUCCESS;
}

CUresult StreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return StreamGetCaptureInfo(handle, status, nullptr, nullptr, nullptr, nullptr);
}

CUresult StreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  stream& target = find_stream(handle);
  require(!target.legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(!target.capturing, CUDA_ERROR_ILLEGAL_STATE);
  target.capturing = std::make_shared<capture>(capture{world().next_id++,
                                                       mode,
                                                       this_thread().serial,
                                                       {target.shared_from_this()},
                                                       std::make_unique<graph>(),
                                                       false});
  world().captures.insert(target.capturing);
  return CUDA_SUCCESS;
}

CUresult StreamEndCapture(CUstream handle, CUgraph* recorded) {
  const stream& target = find_stream(handle);
  const auto ended = target.capturing;
  require(ended && ended->members.front().get() == &target, CUDA_ERROR_ILLEGAL_STATE);
  for (const auto& member : ended->members) member->capturing.reset();
  world().captures.erase(ended);
  *recorded = ended->invalidated ? nullptr : reinterpret_cast<CUgraph>(ended->recorded.release());
  return ended->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult UserObjectCreate(CUuserObject* handle, void* data, CUhostFn destroy, unsigned count,
                          unsigned flags) {
  require(count == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  *handle = reinterpret_cast<CUuserObject>(new user_object{data, [destroy](void* unused) {
                                                             world().callbacks.emplace_back(
                                                                 [=] { destroy(unused); });
                                                             world().work_added.notify_one();
                                                           }});
  return CUDA_SUCCESS;
}

CUresult UserObjectRelease(CUuserObject handle, unsigned) {
  delete reinterpret_cast<user_object*>(handle);
  return CUDA_SUCCESS;
}

CUresult GraphRetainUserObject(CUgraph handle, CUuserObject object, unsigned count,
                               unsigned flags) {
  require(handle != nullptr && count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE);
  reinterpret_cast<graph*>(handle)->user_objects.push_back(*reinterpret_cast<user_object*>(object));
  return UserObjectRelease(object, 1);
}

CUresult GraphInstantiateWithFlags(CUgraphExec* executable, CUgraph handle, unsigned long long) {
  require(handle != nullptr);
  unsafe_during_capture();
  *executable = reinterpret_cast<CUgraphExec>(new graph{*reinterpret_cast<graph*>(handle)});
  return CUDA_SUCCESS;
}

CUresult GraphLaunch(CUgraphExec executable, CUstream handle) {
  stream& target = find_stream(handle);
  const auto launched = std::make_shared<graph>(*reinterpret_cast<graph*>(executable));
  for (operation work : launched->operations) {
    work.takes_slot = false;
    work.keeps = launched;
    enqueue(target, std::move(work));
  }
  enqueue(target, {.keeps = launched});
  return CUDA_SUCCESS;
}

CUresult GraphDestroy(CUgraph handle) {
  delete reinterpret_cast<graph*>(handle);
  return CUDA_SUCCESS;
}

CUresult GraphExecDestroy(CUgraphExec handle) {
  unsafe_during_capture();
  return GraphDestroy(reinterpret_cast<CUgraph>(handle));
}

}  // namespace

symbols graph_symbols() {
  return {SIM_HOST_SYMBOL(ThreadExchangeStreamCaptureMode, 10010),
          SIM_HOST_SYMBOL(StreamGetCaptureInfo, 11030),
          SIM_HOST_SYMBOL(StreamIsCapturing, 10000),
          SIM_SYMBOL(StreamBeginCapture, 10010),
          SIM_SYMBOL(StreamEndCapture, 10000),
          SIM_SYMBOL(UserObjectCreate, 11030),
          SIM_SYMBOL(UserObjectRelease, 11030),
          SIM_SYMBOL(GraphRetainUserObject, 11030),
          SIM_SYMBOL(GraphInstantiateWithFlags, 11040),
          SIM_SYMBOL(GraphLaunch, 10000),
          SIM_SYMBOL(GraphDestroy, 10000),
          SIM_SYMBOL(GraphExecDestroy, 10000)};
}

}  // namespace sim
