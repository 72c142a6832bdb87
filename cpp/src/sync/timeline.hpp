#pragma once

#include "support/block.hpp"
#include "support/owners.hpp"
#include "sync/context_state.hpp"

#include <functional>
#include <limits>
#include <optional>

namespace streamcopy::detail {

/// What queued work needs until the stream has passed it.
struct holdings {
  owner_list owners;
  inline_vector<block, 3> blocks;  ///< Host memory, whose return calls no CUDA function.
};

/// Alive for as long as one of the program's threads runs.
using thread_token = std::weak_ptr<const void>;

/// The events that we have recorded on one stream, in a ring of numbered slots. A slot keeps what
/// the work before its event needs. Work is queued before its slot gets a number, so once an event
/// has completed, all lower slots can be retired too, whichever threads filled them.
///
/// Any thread may retire slots. No driver call runs under the lock, and of the caller's code only
/// the release of a `quick_owner`.
class stream_timeline : immovable {
 public:
  using number = std::uint64_t;

  stream_timeline(context_state& state, int its_device) : context{state}, device{its_device} {}
  ~stream_timeline();

  /// Takes `what` into the next slot and records its event. If that fails it waits for the stream
  /// instead, or else leaves the slot to a later event. `counted` marks the end of a call.
  [[nodiscard]] std::pair<number, driver_result> record(stream_handle stream, holdings& what,
                                                        bool counted);

  /// The event of this slot will come after all that is queued by now.
  [[nodiscard]] number next() const noexcept { return next_.load(std::memory_order_acquire); }

  /// The size of the blocks that its slots hold.
  [[nodiscard]] std::size_t held_bytes() const noexcept {
    return held_bytes_.load(std::memory_order_relaxed);
  }

  /// It takes the lock, so that a caller who then finds the poller awake has been seen.
  [[nodiscard]] std::optional<number> last_pending() {
    const std::scoped_lock lock{mutex_};
    return retired_ < next_ ? std::optional{next_ - 1} : std::nullopt;
  }

  /// Whether the stream has passed the slot, or has failed.
  [[nodiscard]] bool passed(number which);

  /// Whether that is known already. It takes no lock.
  [[nodiscard]] bool retired(number which) const noexcept {
    return which < retired_.load(std::memory_order_acquire) || (closed && retired_ == next_);
  }

  /// Retires all that has passed, with a number of queries logarithmic in the backlog.
  void collect();

  /// Now and then, retires older slots on the thread that has just filled `latest`. Their memory is
  /// reused from that core's cache, which the poller would have taken it out of.
  void keep_up(number latest) noexcept;

  /// The error that ended the stream before it reached the slot, if one did.
  [[nodiscard]] driver_result outcome(number which);

  /// Makes `waiter`, in the current context, wait for the slot's event.
  void order(stream_handle waiter, number which);

  void on_completion(number which, std::function<void()> next);

  /// Notes that all from now on is queued behind a memory wait, which is pending while it lives.
  void add_wait(const owner& wait);

  /// The same for the waits before another timeline's slot, which this stream now waits for.
  void inherit_waits(stream_timeline& other, number which);

  /// Whether the slot is behind a memory wait that has not been retired.
  [[nodiscard]] bool behind_wait(number which);

  context_state& context;
  const int device;
  std::optional<std::weak_ptr<owned_stream>> owned;  ///< Set for a `streamcopy::stream`.
  thread_token thread;                               ///< Set for a per-thread stream.
  std::atomic<bool> has_consumers{};                 ///< A buffer was handed over to the stream.
  std::atomic<number> slots_needed{};                ///< Memory waits for `next` to reach this.
  std::atomic<bool> closed{};  ///< The stream is gone, and its last event is recorded.

 private:
  enum class event_state : std::uint8_t { recorded, being_recorded, not_recorded };

  struct slot {
    event_handle event{};
    std::atomic<event_state> state{};
    bool counted{};
    int borrowers{};  // Calls of `order` that are using the event.
    holdings what;
    std::vector<std::function<void()>> continuations;
  };
  struct memory_wait {
    std::weak_ptr<const void> pending;
    number from;
  };

  slot* find(number which) noexcept;
  slot& claim(number which);
  void wait_without_event(stream_handle stream, number which);
  void retire(number which, driver_result outcome);

  std::mutex mutex_;
  std::vector<std::unique_ptr<slot>> ring_;       // Its size is a power of two.
  std::vector<std::unique_ptr<slot>> set_aside_;  // Their events were in use when their turn came.
  std::atomic<number> retired_{};
  std::atomic<number> next_{};
  std::atomic<std::size_t> held_bytes_{};
  number failed_from_{std::numeric_limits<number>::max()};
  driver_result failure_{};
  std::atomic<bool> has_waits_{};
  std::vector<memory_wait> waits_;
};

using timeline_ptr = std::shared_ptr<stream_timeline>;

/// A slot of a stream's timeline. The default one has passed.
struct fence {
  timeline_ptr on{};
  stream_timeline::number at{};

  /// False only if it is known to have passed.
  [[nodiscard]] bool pending() const noexcept { return on && !on->retired(at); }

  /// Whether a memory wait that the program has yet to satisfy comes before it. Call it under no
  /// lock.
  [[nodiscard]] bool held_up() const;

  friend bool operator==(const fence&, const fence&) = default;
};

struct transfer_access {
  [[nodiscard]] static transfer at(fence end) noexcept {
    transfer made;
    made.timeline_ = std::move(end.on);
    made.slot_ = end.at;
    return made;
  }

  [[nodiscard]] static transfer captured() noexcept {
    transfer made;
    made.captured_ = true;
    return made;
  }

  [[nodiscard]] static fence fence_of(const transfer& done) noexcept {
    return {done.timeline_, done.slot_};
  }

  /// Once the work has run, `position` is one more than that of an index out of range, or zero.
  static void watch_index(transfer& done, std::shared_ptr<const std::uint64_t> position) noexcept {
    done.bad_index_ = std::move(position);
  }
};

}  // namespace streamcopy::detail
