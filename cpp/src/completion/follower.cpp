#include "completion/follower.hpp"

#include "completion/background.hpp"
#include "completion/transfers.hpp"
#include "driver/wait_gate.hpp"

#include <algorithm>

namespace streamcopy {
namespace detail {

captured_point::captured_point(const stream_scope& stream)
    : capture_{stream.capture_id()}, stream_{stream.handle()} {
  require(record_event(event_.get(), stream_));
}

follower::follower(const stream_scope& waiter)
    : waiter_{waiter}, lane_{waiter.capturing() ? nullptr : lane_of(waiter)} {}

void follower::follow(const point& earlier) {
  if (!is_apart_from(earlier)) return;
  const auto recent = std::span{points_}.last(std::min<std::size_t>(points_.size(), 4));
  if (std::ranges::find(recent, earlier) != recent.end()) return;
  earlier.on->order(waiter_.handle(), earlier.at);
  lane_->inherit_waits(*earlier.on, earlier.at);
  points_.push_back(earlier);
}

void follower::follow(const captured_point& earlier) {
  if (waiter_.capturing() && earlier.stream() != waiter_.handle() &&
      earlier.capture() == waiter_.capture_id()) {
    require(wait_for_event(waiter_.handle(), earlier.get()));
  }
}

void follower::follow(const dependency& earlier) {
  follow(transfer_access::point_of(earlier.earlier));
  if (earlier.stream) follow(*earlier.stream, earlier.device);
}

void follower::follow(stream_ref producer, std::optional<int> device) {
  if (producer == waiter_.ref() && !producer.is_default()) return;
  if (producer.is_legacy() && waiter_.capturing()) return;
  if (std::ranges::find(streams_, std::pair{producer, device}) != streams_.end()) return;
  context_handle context = context_of(producer, device);
  if (producer == waiter_.ref() && context == waiter_.context()) return;
  streams_.emplace_back(producer, device);

  const std::uint64_t capture = waiter_.capturing() ? waiter_.capture_id() : 0;
  const context_scope current{context};
  if (touches_capture(producer.get()) != waiter_.capturing()) return;
  const stream_scope theirs{producer, device};
  if (waiter_.capturing()) {
    if (theirs.capture_id() != capture) return;
    const captured_point now{theirs};
    const context_scope back{waiter_.context()};
    follow(now);
    return;
  }
  auto& pool = event_pool::of(theirs);
  const auto give_back = [&](event_handle event) { pool.give(event); };
  const std::unique_ptr<CUevent_st, decltype(give_back)> borrowed{pool.take(), give_back};
  require(record_event(borrowed.get(), producer.get()));
  if (wait_is_pending()) {
    const auto their_lane = lane_of(theirs);
    lane_->inherit_waits(*their_lane, their_lane->next());
  }
  const context_scope back{waiter_.context()};
  require(wait_for_event(waiter_.handle(), borrowed.get()));
}

}  // namespace detail

void order_after(stream_ref stream, std::span<const dependency> earlier,
                 std::optional<int> device) {
  if (earlier.empty()) return;
  const detail::stream_scope scope{stream, device};
  detail::follower waiter{scope};
  for (const auto& each : earlier) waiter.follow(each);
}

}  // namespace streamcopy
