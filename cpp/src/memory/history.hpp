#pragma once

#include "completion/takers.hpp"

#include <cstdint>
#include <mutex>
#include <vector>

namespace streamcopy::detail {

enum class access : std::uint8_t {
  hold,   ///< It needs the memory to stay. Later calls do not wait for it.
  watch,  ///< It follows writes, as a memory wait does. Later calls do not wait for it either.
  read,
  write,
};

/// How much of a buffer's past a stream waits for. Work that a memory wait holds up is left out
/// wherever the program may be counting on this very stream to satisfy that wait.
enum class follow : std::uint8_t {
  nothing,
  allocation,
  free_calls,  ///< Our calls that are not held up.
  signal,      ///< Those and the first value, for a memory operation.
  hand_over,   ///< Our calls, and the takers that were not guessed.
  everything,
};

/// Who has used one buffer, and is not known to have finished. Any thread may call it.
class history : immovable {
 public:
  /// What a buffer starts with.
  struct origin {
    stream_ref home;
    std::shared_ptr<lane> home_lane{};  ///< Null if it was made in a capture.
    point allocated{};
    point filled{};  ///< The end of the `to_device` that made it.
  };

  struct taking {
    taker who;
    bool guessed{};
  };

  explicit history(origin start) noexcept : own_origin_{std::move(start)} {}

  /// For a part of a buffer that has only been filled, and that nobody else can see yet. The whole
  /// must outlive it.
  explicit history(const history* whole)
      : origin_{whole->origin_}, captured_{whole->captured_}, involved_{!captured_.empty()} {}

  [[nodiscard]] const origin& start() const noexcept { return origin_; }

  /// Only before anyone else can see the buffer.
  void set_filled(point end) noexcept { own_origin_.filled = std::move(end); }

  void order(follower& waiter, access how, follow depth);

  /// Adds a call that ended at `end`. `began` is its lane's next ticket from before it queued
  /// anything.
  void add(const point& end, lane::ticket began, access how);
  void add(std::shared_ptr<const captured_point> end, access how);
  void add(taking next);

  /// Calls `visit` for each point that is not known to have passed. For the last owner.
  template <class Visit>
  void for_each_end(Visit visit) const {
    const point& first = own_origin_.filled.on ? own_origin_.filled : own_origin_.allocated;
    if (first.pending()) visit(first);
    for (const use& each : uses_) {
      if (each.end.pending()) visit(each.end);
    }
  }

  [[nodiscard]] std::vector<taking> remove_takers() {
    const std::scoped_lock lock{mutex_};
    return std::exchange(takers_, {});
  }

  /// Whether it has takers or events.
  [[nodiscard]] bool involved() const noexcept { return involved_; }

 private:
  struct use {
    point end;
    access how;
  };
  struct captured_use {
    std::shared_ptr<const captured_point> end;
    access how;
  };

  [[nodiscard]] bool is_home(const std::shared_ptr<lane>& other) const noexcept {
    return other && other == origin_.home_lane;
  }
  void order_after_takers(follower& waiter, follow depth);

  origin own_origin_{stream_ref::from_integer(0)};
  const origin& origin_{own_origin_};
  std::mutex mutex_;
  std::vector<use> uses_;  // In program order.
  std::vector<captured_use> captured_;
  std::vector<taking> takers_;
  // So that a call on the one stream that has used it takes no lock.
  std::atomic<const lane*> only_user_{};
  std::atomic<bool> used_{};
  std::atomic<bool> involved_{};
};

}  // namespace streamcopy::detail
