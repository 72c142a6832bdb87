#include "lifetime/guard.hpp"

// An event cannot cross the edge of a capture without invalidating or extending it. So a graph
// follows only streams of its own capture, and work outside follows no captured work.
namespace streamcopy {
namespace detail {
namespace {

cuuint64_t capture_id(CUstream stream) {
  CUstreamCaptureStatus state{};
  cuuint64_t id = 0;
  cu().StreamGetCaptureInfo(stream, &state, &id, nullptr, nullptr, nullptr);
  return id;
}

void order_after_stream(const stream_scope& waiter, stream_ref producer,
                        std::optional<int> device) {
  if (producer.get() == waiter.handle() && !producer.is_default()) return;
  if (producer.is_legacy() && waiter.capturing()) return;
  CUcontext context = context_of(producer, device);
  if (producer.get() == waiter.handle() && context == waiter.context()) return;

  const auto wait_for = [&](CUevent event) {
    cu().EventRecord(event, producer.get());
    const context_scope back{waiter.context()};
    cu().StreamWaitEvent(waiter.handle(), event, 0U);
  };
  const cuuint64_t waiters_capture = waiter.capturing() ? capture_id(waiter.handle()) : 0;
  const context_scope current{context};
  if (touches_capture(producer.get()) != waiter.capturing()) return;
  if (waiter.capturing()) {
    if (capture_id(producer.get()) == waiters_capture) wait_for(event{}.get());
    return;
  }
  auto& pool = event_pool::of(stream_scope{producer, device});
  const auto give_back = [&](CUevent event) { pool.give(event); };
  const std::unique_ptr<CUevent_st, decltype(give_back)> borrowed{pool.take(), give_back};
  wait_for(borrowed.get());
}

}  // namespace

void transfer_access::order(const stream_scope& waiter, const lane* waiters_lane,
                            const transfer& earlier) {
  if (!earlier.lane_ || earlier.lane_.get() == waiters_lane || waiter.capturing()) return;
  earlier.lane_->order(waiter.handle(), earlier.ticket_);
}

void order(const stream_scope& waiter, const lane* waiters_lane, const dependency& earlier) {
  transfer_access::order(waiter, waiters_lane, earlier.earlier);
  if (earlier.stream) order_after_stream(waiter, *earlier.stream, earlier.device);
}

}  // namespace detail

void order_after(stream_ref stream, std::span<const dependency> earlier,
                 std::optional<int> device) {
  if (earlier.empty()) return;
  const detail::stream_scope waiter{stream, device};
  for (const auto& each : earlier) detail::order(waiter, nullptr, each);
}

}  // namespace streamcopy
