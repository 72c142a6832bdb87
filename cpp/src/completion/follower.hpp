#pragma once

#include "completion/lane.hpp"

#include <utility>
#include <vector>

namespace streamcopy::detail {

/// A place in a capture, which other streams of that capture can wait for.
class captured_point : immovable {
 public:
  explicit captured_point(const stream_scope& stream);

  [[nodiscard]] std::uint64_t capture() const noexcept { return capture_; }
  [[nodiscard]] stream_handle stream() const noexcept { return stream_; }
  [[nodiscard]] event_handle get() const noexcept { return event_.get(); }

 private:
  std::uint64_t capture_;
  stream_handle stream_;
  event event_;
};

/// Makes one stream wait for earlier work, by events and once for each.
///
/// An event cannot cross the edge of a capture without invalidating or extending it. So a graph
/// follows only streams of its own capture, and work outside follows no captured work.
class follower : immovable {
 public:
  explicit follower(const stream_scope& waiter);

  [[nodiscard]] const stream_scope& stream() const noexcept { return waiter_; }

  /// The waiter's own. Null while it captures.
  [[nodiscard]] const std::shared_ptr<lane>& own_lane() const noexcept { return lane_; }

  /// Whether following a point would take an event.
  [[nodiscard]] bool is_apart_from(const point& earlier) const noexcept {
    return lane_ && earlier.on != lane_ && earlier.pending();
  }

  void follow(const point& earlier);
  void follow(const captured_point& earlier);
  void follow(const dependency& earlier);

  /// All that a stream has queued. `device` says whose default stream is meant.
  void follow(stream_ref producer, std::optional<int> device);

 private:
  const stream_scope& waiter_;
  std::shared_ptr<lane> lane_;
  std::vector<point> points_;
  std::vector<std::pair<stream_ref, std::optional<int>>> streams_;
};

}  // namespace streamcopy::detail
