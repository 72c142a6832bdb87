#pragma once

#include "lifetime/events.hpp"

#include <streamcopy/transfer.hpp>

#include <atomic>
#include <cstdint>
#include <deque>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace streamcopy::detail {

/// What queued work needs until the stream has passed it.
struct holdings {
  owner held;  ///< The caller's. Its destructor may do anything, so it goes to the releaser.
  std::shared_ptr<const void> scratch;  ///< Ours. Dropping it never blocks.
};

/// The guards of one stream, in the order in which they were added. Any thread may retire them.
/// No driver call and none of the caller's destructors runs under its lock.
class lane : immovable {
 public:
  using ticket = std::uint64_t;

  explicit lane(event_pool& events) : events_{events} {}

  /// Records an event and keeps `what` until it has passed. If it throws, `what` is untouched.
  /// `counted` marks the last guard of a call.
  ticket record(CUstream stream, holdings& what, bool counted);

  /// Takes over an event that is already recorded.
  ticket adopt(CUevent event, ticket earlier, holdings& what, bool counted);

  /// Whether the stream has passed the ticket, or has failed. Needs relaxed capture mode.
  [[nodiscard]] bool passed(ticket which);

  /// Retires all that has passed, with a number of queries logarithmic in the backlog.
  void collect();

  /// Now and then, retires older tickets on the thread that has just added `latest`. Their memory
  /// is reused from that core's cache, which the poller would have taken it out of.
  void keep_up(ticket latest) noexcept;

  /// Whether `keep_up` has succeeded since this was last asked.
  [[nodiscard]] bool kept_up() noexcept { return kept_up_.exchange(false); }

  /// Throws the error that ended the stream before it reached the ticket.
  void throw_if_failed(ticket which);

  /// Makes `waiter`, in the current context, wait for the ticket.
  void order(CUstream waiter, ticket which);

  void hold(ticket which, owner extra);
  [[nodiscard]] bool empty();
  [[nodiscard]] event_pool& events() const noexcept { return events_; }

 private:
  struct entry {
    CUevent event;  // Null once retired.
    // Threads that share a stream may add entries in another order than they recorded them. Only
    // tickets below this one are known to come first in the stream.
    ticket earlier;
    holdings what;
    bool counted;
  };

  entry* find(ticket which);
  void retire(ticket which, CUresult outcome);

  event_pool& events_;
  std::mutex mutex_;
  std::deque<entry> entries_;
  ticket first_{};
  std::atomic<ticket> next_{};
  std::atomic<bool> kept_up_{};
  int borrowers_{};  // While `order` uses an event, retired ones wait in `parked_`.
  std::vector<CUevent> parked_;
  ticket failed_from_{std::numeric_limits<ticket>::max()};
  CUresult failure_{};
};

}  // namespace streamcopy::detail
