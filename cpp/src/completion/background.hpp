#pragma once

#include "completion/lane.hpp"

#include <streamcopy/transfer.hpp>

#include <memory>
#include <utility>
#include <vector>

// Two threads, both asleep when nothing is pending. The poller retires guards and runs none of the
// caller's destructors, so a destructor that blocks cannot hold up staging memory. The releaser
// runs them.
namespace streamcopy::detail {

[[nodiscard]] std::shared_ptr<lane> lane_of(const stream_scope& stream);

/// A lane that belongs to no stream id, for a single guard.
[[nodiscard]] std::shared_ptr<lane> private_lane(const stream_scope& stream);

/// For a background thread: runs `work` in relaxed capture mode, unless the process is exiting.
/// Returns whether it ran to its end.
bool unless_exiting(const std::function<void()>& work) noexcept;

void start_background();
void wake_poller();

/// Says that someone has begun to wait for the poller, which then looks more often for a while.
void hurry_poller();

/// Retires what has passed on every stream, on the calling thread. Needs relaxed capture mode.
void collect_all();

/// The end of each stream that has something pending.
[[nodiscard]] std::vector<point> newest_points();

/// Drops quick owners and hands the rest to the releaser, which then takes `finished` off the
/// pending count. It calls no CUDA function, so a driver callback may use it.
void release_later(std::vector<owner> owners, std::size_t finished);
void release_later(owner held, std::size_t finished);

void count_pending() noexcept;
[[nodiscard]] std::size_t pending_count() noexcept;

inline owner both(owner first, owner second) {
  if (!first) return second;
  return std::make_shared<std::pair<owner, owner>>(std::move(first), std::move(second));
}

}  // namespace streamcopy::detail
