#include "driver/streams.hpp"

#include "driver/api.hpp"
#include "driver/wait_gate.hpp"
#include "support/message.hpp"

#include <streamcopy/testing.hpp>

#include <array>
#include <utility>

namespace streamcopy {
namespace detail {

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

}  // namespace detail

using namespace detail;

testing::graph::graph(stream_ref stream, capture_mode mode) : stream_{stream} {
  constexpr std::array modes{CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
                             CU_STREAM_CAPTURE_MODE_RELAXED};
  if (stream.is_legacy()) refuse("the legacy default stream cannot be captured; make a Stream");
  const context_scope current{context_of(stream)};
  cu().StreamBeginCapture(stream.get(), modes.at(static_cast<std::size_t>(mode)));
  capturing_ = true;
  ++known_captures;
}

testing::graph::~graph() { close(); }

void testing::graph::finish() {
  if (!std::exchange(capturing_, false)) refuse("this capture has already ended");
  --known_captures;
  const auto destroy = [](CUgraph unused) { cu().GraphDestroy.raw(unused); };
  const context_scope current{context_of(stream_)};
  CUgraph captured = nullptr;
  cu().StreamEndCapture(stream_.get(), &captured);
  const relaxed_mode relaxed;
  const std::unique_ptr<CUgraph_st, decltype(destroy)> recorded{captured};
  cu().GraphInstantiateWithFlags(&executable_, captured, 0ULL);
}

void testing::graph::launch(stream_ref stream) const {
  if (capturing_) refuse("the capture has not ended");
  if (executable_ == nullptr) refuse("the graph is closed");
  const relaxed_mode relaxed;
  const context_scope current{context_of(stream)};
  cu().GraphLaunch(executable_, stream.get());
}

void testing::graph::close() noexcept {
  if (capturing_) --known_captures;
  const auto* api = std::exchange(capturing_, false) ? cu_if_usable() : nullptr;
  CUgraph abandoned = nullptr;
  if (api != nullptr) api->StreamEndCapture.raw(stream_.get(), &abandoned);
  if (abandoned != nullptr) api->GraphDestroy.raw(abandoned);
  if (executable_ != nullptr) destroy_relaxed([&] { cu().GraphExecDestroy(executable_); });
  executable_ = nullptr;
}

}  // namespace streamcopy
