#pragma once

#include "support/basics.hpp"
#include "support/waiting.hpp"

#include <streamcopy/transfer.hpp>

// Freeing pinned or device memory and loading a module wait for all running GPU work, and hold up
// every other thread's copies meanwhile. Behind a memory wait that the program has yet to satisfy
// they would never return. The gate keeps the two apart.
namespace streamcopy::detail {

/// Above zero: that many pending waits. Below zero: that many blocking calls.
inline std::atomic<long> wait_gate{0};

inline bool enter_gate(long step) noexcept {
  for (long seen = wait_gate; seen * step >= 0;) {
    if (wait_gate.compare_exchange_weak(seen, seen + step)) return true;
  }
  return false;
}

/// Counts one memory wait as pending for as long as the result lives. If a blocking call is under
/// way, it first waits for that to end.
[[nodiscard]] inline owner register_wait() {
  for (backoff waiting; !enter_gate(1);) waiting.pause();
  return quick_owner(&wait_gate, [](void*) noexcept { --wait_gate; });
}

[[nodiscard]] inline bool wait_is_pending() noexcept { return wait_gate > 0; }

/// Permission for such a blocking call. It is false while a memory wait is pending.
class blocking_permit : immovable {
 public:
  blocking_permit() : granted_{enter_gate(-1)} {}
  ~blocking_permit() { wait_gate += granted_ ? 1 : 0; }
  explicit operator bool() const noexcept { return granted_; }

 private:
  bool granted_;
};

}  // namespace streamcopy::detail
