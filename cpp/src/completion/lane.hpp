#pragma once

#include "completion/events.hpp"

#include <streamcopy/transfer.hpp>

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace streamcopy::detail {

/// What queued work needs until the stream has passed it.
struct holdings {
  owner held;  ///< The caller's. Its destructor may do anything, so it goes to the releaser.
  std::shared_ptr<const void> scratch;  ///< Ours. Dropping it only gives a range back to a pool.
};

/// Alive for as long as one of the program's threads runs.
using thread_token = std::weak_ptr<const void>;

/// Whether a lane's stream can still be named. `takers.cpp` keeps it.
struct stream_standing {
  std::optional<std::weak_ptr<owned_stream>> owned;  ///< Set for a `streamcopy::stream`.
  thread_token thread;                               ///< Set for a per-thread stream.
  std::atomic<bool> taken{};                         ///< A buffer was handed to it.
  std::atomic<bool> owes{};                          ///< Memory waits for its next event.
  std::atomic<bool> closed{};                        ///< It is gone, and `last` is set if needed.
  std::optional<std::uint64_t> last;
};

/// The state of one stream's transfers, in the order in which they were added: what each holds,
/// what runs when it is done, and its error. Any thread may retire them. No driver call and none of
/// the caller's code runs under its lock.
class lane : immovable {
 public:
  using ticket = std::uint64_t;
  using continuation = std::function<void()>;

  explicit lane(event_pool& events) : events_{events} {}

  /// Records an event and keeps `what` until it has passed. If it throws, `what` is untouched.
  /// `counted` marks the last guard of a call.
  ticket record(stream_handle stream, holdings& what, bool counted);

  /// Takes over an event that is already recorded.
  ticket adopt(event_handle event, ticket earlier, holdings& what, bool counted);

  /// Every ticket below this one comes before whatever is queued from now on.
  [[nodiscard]] ticket next() const noexcept { return next_; }

  /// Whether the stream has passed the ticket, or has failed. Needs relaxed capture mode.
  [[nodiscard]] bool passed(ticket which);

  /// Whether that is known already. It takes no lock.
  [[nodiscard]] bool retired(ticket which) const noexcept { return which < first_; }

  /// Retires all that has passed, with a number of queries logarithmic in the backlog.
  void collect();

  /// Now and then, retires older tickets on the thread that has just added `latest`. Their memory
  /// is reused from that core's cache, which the poller would have taken it out of.
  void keep_up(ticket latest) noexcept;

  /// Whether `keep_up` has succeeded since this was last asked.
  [[nodiscard]] bool kept_up() noexcept { return kept_up_.exchange(false); }

  /// The error that ended the stream before it reached the ticket, if one did.
  [[nodiscard]] driver_result outcome(ticket which);

  /// Makes `waiter`, in the current context, wait for the ticket.
  void order(stream_handle waiter, ticket which);

  /// Keeps one of the caller's objects until the ticket has passed.
  void hold(ticket which, owner extra);

  /// The same for memory of ours, which the retiring thread drops. That may call the driver.
  void hold_memory(ticket which, std::shared_ptr<const void> memory);

  void on_completion(ticket which, continuation next);

  /// Notes that all from now on is queued behind a memory wait, which is pending while it lives.
  void add_wait(const std::shared_ptr<const void>& wait);

  /// The same for the waits that hold up another lane's ticket, which this stream now follows.
  void inherit_waits(lane& other, ticket which);

  /// Whether the ticket is behind a memory wait that has not been retired.
  [[nodiscard]] bool behind_wait(ticket which);

  [[nodiscard]] bool empty();
  [[nodiscard]] event_pool& events() const noexcept { return events_; }

  stream_standing standing;

 private:
  /// What was added to a ticket afterwards. In lists, since a chain would be freed by recursion.
  struct additions {
    std::vector<owner> held;
    std::vector<std::shared_ptr<const void>> memory;
    std::vector<continuation> next;
  };
  struct entry {
    event_handle event;  // Null once retired.
    // Threads that share a stream may add entries in another order than they recorded them. Only
    // tickets below this one are known to come first in the stream.
    ticket earlier;
    holdings what;
    bool counted;
    std::shared_ptr<const void> memory{};  // The first from `hold_memory`, and often the only one.
    std::unique_ptr<additions> more{};

    additions& added() { return *(more ? more : more = std::make_unique<additions>()); }
  };
  struct memory_wait {
    std::weak_ptr<const void> pending;
    ticket from;
  };

  entry* find(ticket which);
  void retire(ticket which, driver_result outcome);

  event_pool& events_;
  std::mutex mutex_;
  std::deque<entry> entries_;
  std::atomic<ticket> first_{};
  std::atomic<ticket> next_{};
  std::atomic<bool> kept_up_{};
  int borrowers_{};  // While `order` uses an event, retired ones wait in `parked_`.
  std::vector<event_handle> parked_;
  ticket failed_from_{std::numeric_limits<ticket>::max()};
  driver_result failure_{};
  std::atomic<bool> has_waits_{};
  std::vector<memory_wait> waits_;
};

/// A place in a stream. The default one has passed.
struct point {
  std::shared_ptr<lane> on{};
  lane::ticket at{};

  /// False only if it is known to have passed.
  [[nodiscard]] bool pending() const noexcept { return on && !on->retired(at); }

  /// Whether a memory wait that the program has yet to satisfy comes before it. Needs relaxed
  /// capture mode, and no lock.
  [[nodiscard]] bool held_up() const;

  friend bool operator==(const point&, const point&) = default;
};

}  // namespace streamcopy::detail
