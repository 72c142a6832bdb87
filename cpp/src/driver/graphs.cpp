#include "driver/graphs.hpp"

#include "driver/api.hpp"

#include <array>

namespace streamcopy::detail {

void retain_in_graph(stream_handle stream, void* object, void (*release)(void*) noexcept) {
  std::unique_ptr<void, void (*)(void*)> ours{object, release};
  CUstreamCaptureStatus state{};
  CUgraph graph = nullptr;
  cu().StreamGetCaptureInfo(stream, &state, nullptr, &graph, nullptr, nullptr);
  CUuserObject holder = nullptr;
  cu().UserObjectCreate(&holder, object, release, 1U, unsigned{CU_USER_OBJECT_NO_DESTRUCTOR_SYNC});
  [[maybe_unused]] const void* now_the_drivers = ours.release();
  const auto& retain = cu().GraphRetainUserObject;
  if (const CUresult code = retain.raw(graph, holder, 1, CU_GRAPH_USER_OBJECT_MOVE)) {
    cu().UserObjectRelease.raw(holder, 1);
    fail(code, retain.name);
  }
}

void begin_capture(stream_ref stream, testing::capture_mode mode) {
  constexpr std::array modes{CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
                             CU_STREAM_CAPTURE_MODE_RELAXED};
  const context_scope current{context_of(stream)};
  cu().StreamBeginCapture(stream.get(), modes.at(static_cast<std::size_t>(mode)));
}

executable_handle end_capture(stream_ref stream) {
  const auto destroy = [](CUgraph unused) { cu().GraphDestroy.raw(unused); };
  const context_scope current{context_of(stream)};
  CUgraph captured = nullptr;
  cu().StreamEndCapture(stream.get(), &captured);
  const relaxed_mode relaxed;
  const std::unique_ptr<CUgraph_st, decltype(destroy)> recorded{captured};
  CUgraphExec executable = nullptr;
  cu().GraphInstantiateWithFlags(&executable, captured, 0ULL);
  return executable;
}

void abandon_capture(stream_ref stream) noexcept {
  const auto* api = cu_if_usable();
  CUgraph abandoned = nullptr;
  if (api != nullptr) api->StreamEndCapture.raw(stream.get(), &abandoned);
  if (abandoned != nullptr) api->GraphDestroy.raw(abandoned);
}

void launch_graph(executable_handle graph, stream_handle stream) {
  cu().GraphLaunch(graph, stream);
}

void destroy_graph(executable_handle graph) noexcept {
  destroy_relaxed([graph] { cu().GraphExecDestroy(graph); });
}

}  // namespace streamcopy::detail
