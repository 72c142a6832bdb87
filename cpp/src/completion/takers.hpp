#pragma once

#include "completion/follower.hpp"

// A taker is a stream on which other code uses our memory. When the memory is dropped, an event on
// that stream marks the end of that use. The handle may be dead by then, and recording an event
// while another thread begins or ends a capture on the stream can crash the driver. So only the
// program's threads mark, and only a handle that is vouched for. Any other mark becomes a debt of
// the stream, which its next event pays.
namespace streamcopy::detail {

struct taker {
  stream_ref stream;
  int device{};
  std::shared_ptr<lane> known{};  ///< Null if the stream has only been seen capturing.
  std::shared_ptr<const stream_keeper> keeper{};
  thread_token thread{};  ///< The one that handed the memory over.
  bool optional{};        ///< If the stream is gone, it holds nothing back.

  [[nodiscard]] bool same_stream(const taker& other) const noexcept {
    return known && other.known ? known == other.known
                                : stream == other.stream && device == other.device;
  }
};

/// Fills in what the calling thread knows. Nothing if the stream could never be found again.
[[nodiscard]] std::optional<taker> make_taker(taker seen);

/// Makes `waiter` follow all that the taker has queued, if its handle can be used here.
void follow_taker(follower& waiter, const taker& who);

/// Returns the point that ends the taker's use of `memory`, or else holds `memory` as a debt.
[[nodiscard]] point mark_or_defer(taker who, const owner& memory, std::size_t nbytes) noexcept;

/// What waits for the lane's next event.
[[nodiscard]] owner collect_debts(lane& debtor);

/// Marks what was left to this thread. Returns whether some of that has to be tried again.
bool settle_debts();
[[nodiscard]] bool has_debts_to_settle() noexcept;

/// The memory that waits for streams which may never be seen again.
[[nodiscard]] std::size_t stranded_bytes() noexcept;

/// Lets go of all debts by waiting for their devices. It needs a `blocking_permit`.
void outwait_debts();

/// Lets a per-thread stream's lane be marked on this thread, and closes it when the thread ends.
void adopt_per_thread_lane(const std::shared_ptr<lane>& fresh, int device);

/// A `streamcopy::stream`'s handle. Its last event stands for every later mark.
class owned_stream : immovable {
 public:
  [[nodiscard]] static std::shared_ptr<owned_stream> make(int device, int priority);
  ~owned_stream();

  [[nodiscard]] stream_handle get() const noexcept { return handle_; }
  [[nodiscard]] int priority() const noexcept { return priority_; }

 private:
  stream_handle handle_{};
  int device_{};
  int priority_{};
  std::shared_ptr<lane> lane_;
};

/// Null unless the handle is that of a live `streamcopy::stream`.
[[nodiscard]] std::shared_ptr<lane> lane_of_own_stream(stream_ref handle);

}  // namespace streamcopy::detail
