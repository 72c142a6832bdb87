#pragma once

#include "sync/deferred_free.hpp"

#include <streamcopy/buffer.hpp>

namespace streamcopy::detail {

class captured_event;

/// A block of device memory, which buffers and graphs share. It is freed once the last of them has
/// let go and its fences have passed, so an array can outlive the stream that it was made on.
struct allocation : deferred_free, immovable {
  fence ready{};  ///< Other streams may use it after this.
  int device{};
  bool from_resource{};  ///< It may then be memory of any kind.
  std::mutex mutex{};    ///< For the fences.

  ~allocation();
};

/// How much of a buffer's past a stream waits for. Work that a memory wait holds up is left out
/// wherever the program may be counting on this very stream to satisfy that wait.
enum class wait_depth : std::uint8_t {
  nothing,
  allocation,
  free_calls,  ///< Our calls that are not held up.
  signal,      ///< Those and the first value, for a memory operation.
  hand_over,   ///< Our calls, and the consumers that were not guessed.
  everything,
};

/// What the copies of a `buffer` share: its memory, and who has used it and is not known to have
/// finished. Any thread may call it.
class buffer_state : immovable, public std::enable_shared_from_this<buffer_state> {
 public:
  /// `its_timeline` is null if it is made in a capture.
  buffer_state(std::shared_ptr<allocation> block, std::size_t nbytes, stream_ref made_on,
               timeline_ptr its_timeline) noexcept
      : memory{std::move(block)},
        home{made_on},
        home_timeline{std::move(its_timeline)},
        nbytes_{nbytes} {}
  ~buffer_state();

  [[nodiscard]] static buffer make(std::shared_ptr<allocation> block, std::size_t nbytes,
                                   const stream_call& call);

  /// Some bytes of a buffer that has only been filled, with a history of their own.
  [[nodiscard]] static buffer part_of(buffer& whole, std::size_t offset, std::size_t nbytes);

  /// Makes a call that is about to use it wait for earlier work.
  void order(stream_call& waiter, access how, wait_depth depth);

  /// Adds a call that has been queued.
  void add(const fence& end, access how);
  void add(std::shared_ptr<const captured_event> end, access how);

  /// Later calls wait for the consumer: for good, or if `lent` until `end_loan`.
  void add(consumer_stream next, bool lent);
  void end_loan(const consumer_stream& which) noexcept;

  /// Records an event after each consumer's work, and forgets the consumers.
  void take_back() noexcept;

  /// Whether it has consumers or captured events.
  [[nodiscard]] bool shared() const noexcept { return shared_; }

  const std::shared_ptr<allocation> memory;
  const stream_ref home;
  const timeline_ptr home_timeline;

 private:
  struct use {
    fence end;
    access how{};
  };
  struct captured_use {
    std::shared_ptr<const captured_event> end;
    access how;
  };
  struct tracked_consumer : consumer_stream {
    std::size_t loans_begun{};
    std::size_t loans_ended{};
    bool for_good{};

    [[nodiscard]] bool finished() const noexcept { return !for_good && loans_begun == loans_ended; }
  };

  void order_after_calls(stream_call& waiter, access how, wait_depth depth);
  void order_after_consumers(stream_call& waiter, wait_depth depth);
  void forget_if_recorded(tracked_consumer finished) noexcept;
  void note_first_users_call(stream_timeline::number slot, access how) noexcept;
  void list_first_users_calls();
  void list(const fence& end, access how);

  std::size_t nbytes_;
  fence filled_;  // Set before anyone else can see the buffer.
  std::mutex mutex_;
  inline_vector<use, 2> uses_;  // In program order.
  std::vector<captured_use> captured_;
  std::vector<tracked_consumer> consumers_;
  // While `uses_` is empty, calls on the first stream that used it take no lock. They leave one
  // more than their slot here, by `access`.
  timeline_ptr first_user_;
  std::atomic<const stream_timeline*> first_user_address_{};
  std::array<std::atomic<stream_timeline::number>, 6> first_users_calls_{};
  std::atomic<bool> has_uses_{};
  std::atomic<bool> shared_{};
};

}  // namespace streamcopy::detail
