#pragma once

#include "support/basics.hpp"

#include <streamcopy/transfer.hpp>

// Freeing pinned or device memory and loading a module wait for all running GPU work, and hold up
// every other thread's copies meanwhile. Behind a memory wait that the program has yet to satisfy
// they would never return. The gate keeps the two apart.
namespace streamcopy::detail {

/// Counts one memory wait as pending for as long as the result lives. If a blocking call is under
/// way, it first waits for that to end.
[[nodiscard]] owner register_wait();

[[nodiscard]] bool wait_is_pending() noexcept;

/// Permission for such a blocking call. It is false while a memory wait is pending.
class blocking_permit : immovable {
 public:
  blocking_permit();
  ~blocking_permit();
  explicit operator bool() const noexcept { return granted_; }

 private:
  bool granted_;
};

}  // namespace streamcopy::detail
