#include "driver/wait_gate.hpp"

#include "support/waiting.hpp"

#include <atomic>

namespace streamcopy::detail {
namespace {

// Above zero: that many pending waits. Below zero: that many blocking calls.
std::atomic<long> gate{0};

bool enter(long step) noexcept {
  long seen = gate.load();
  while (seen * step >= 0) {
    if (gate.compare_exchange_weak(seen, seen + step)) return true;
  }
  return false;
}

}  // namespace

owner register_wait() {
  if (!enter(1)) {
    for (backoff waiting; !enter(1);) waiting.pause();
  }
  return quick_owner(&gate, [](void*) noexcept { --gate; });
}

bool wait_is_pending() noexcept { return gate > 0; }

blocking_permit::blocking_permit() : granted_{enter(-1)} {}

blocking_permit::~blocking_permit() {
  if (granted_) ++gate;
}

}  // namespace streamcopy::detail
