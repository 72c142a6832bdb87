#pragma once

#include "support/basics.hpp"
#include "support/waiting.hpp"

#include <streamcopy/transfer.hpp>

// Freeing pinned or device memory and loading a module wait for all running GPU work, and hold up
// every other thread's copies meanwhile. Behind a memory wait that the program has yet to satisfy
// they would never return. The gate keeps the two apart.
namespace streamcopy::detail {

/// Above zero: that many pending waits. Below zero: that many blocking calls.
using gate = std::atomic<long>;

inline gate wait_gate{0};

/// For unmapping, which the driver's manual allows to wait, though it has never been seen to. It
/// leaves out a stall, whose watchdog would end that wait.
inline gate unmapping_gate{0};

inline bool enter(gate& which, long step) noexcept {
  for (long seen = which; seen * step >= 0;) {
    if (which.compare_exchange_weak(seen, seen + step)) return true;
  }
  return false;
}

/// Counts one memory wait as pending for as long as the result lives. If a blocking call is under
/// way, it first waits for that to end.
[[nodiscard]] inline owner register_wait(gate& which) {
  for (backoff waiting; !enter(which, 1);) waiting.pause();
  return quick_owner(&which, [](void* entered) noexcept { --*static_cast<gate*>(entered); });
}

[[nodiscard]] inline bool wait_is_pending() noexcept { return wait_gate > 0; }

/// The captures that are known to be under way. The driver has no way to ask for all.
inline std::atomic<long> known_captures{0};

class known_capture : immovable {
 public:
  known_capture() noexcept { ++known_captures; }
  ~known_capture() { --known_captures; }
};

/// Permission for such a blocking call. It is false while a memory wait is pending.
class blocking_permit : immovable {
 public:
  explicit blocking_permit(gate& which = wait_gate) : gate_{which}, granted_{enter(which, -1)} {}
  ~blocking_permit() { gate_ += granted_ ? 1 : 0; }
  explicit operator bool() const noexcept { return granted_; }

 private:
  gate& gate_;
  bool granted_;
};

}  // namespace streamcopy::detail
