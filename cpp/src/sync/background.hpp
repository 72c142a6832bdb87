#pragma once

#include "sync/timeline.hpp"

#include <span>

// Two threads, both asleep when nothing is pending. The poller retires slots and runs none of the
// caller's destructors, so a destructor that blocks cannot hold up staging memory. The releaser
// runs them.
namespace streamcopy::detail {

/// The stream's context must be current, and it may not be capturing.
[[nodiscard]] timeline_ptr timeline_of(stream_ref stream, std::uint64_t id, context_handle context);

/// For a background thread: runs `work` in relaxed capture mode, unless the process is exiting.
/// Returns whether it ran to its end.
bool unless_exiting(const std::function<void()>& work) noexcept;

void start_background();
void wake_poller();

/// Says that someone has begun to wait for the poller, which then looks more often for a while.
void hurry_poller();

/// Retires what has passed on every stream, and frees the memory that waited for it.
void collect_all();

/// The end of each stream that has something pending.
[[nodiscard]] std::vector<fence> newest_fences();

/// Drops quick owners and hands the rest to the releaser, which then takes `finished` off the
/// pending count. It calls no CUDA function, so a driver callback may use it.
void release_later(std::span<owner> owners, std::size_t finished = 0);

void count_pending() noexcept;
[[nodiscard]] std::size_t pending_count() noexcept;

}  // namespace streamcopy::detail
