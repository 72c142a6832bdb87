#pragma once

#include "support/basics.hpp"
#include "support/cpus.hpp"
#include "support/waiting.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace streamcopy::detail {

/// Sleeps until `word` is woken, unless it no longer holds `seen`. Unlike `atomic::wait`, it does
/// not yield first, which on a busy core costs a whole time slice.
inline void sleep_on(std::atomic<unsigned>& word, unsigned seen) noexcept {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
}

inline void wake_sleepers_on(std::atomic<unsigned>& word) noexcept {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

/// A worker thread, as seen by those who wake it.
///
/// When no core is idle, as after PyTorch has used its threads, Linux puts woken threads on the
/// waker's own core, where they only take turns. So the waker says where each is to run.
class alignas(64) sleeper : immovable {
 public:
  /// The worker's first call.
  void enrol() noexcept {
    ask_for_short_slices();
    sched_getaffinity(0, sizeof placed_, &placed_);
    thread_ = thread_number();
  }

  /// For the worker. It returns at once if `has_work`, which is asked once a waker would see it.
  template <class HasWork>
  void sleep(HasWork has_work) noexcept {
    asleep_ = 1;
    if (has_work()) asleep_ = 0;
    while (asleep_ != 0) sleep_on(asleep_, 1);
  }

  /// False if it was awake.
  bool wake(const cpu_set_t& where) noexcept {
    if (asleep_ == 0) return false;
    place(where);
    if (asleep_.exchange(0) != 0) wake_sleepers_on(asleep_);
    return true;
  }

 private:
  /// An affinity that someone else has set, as with `taskset -a`, stays.
  void place(const cpu_set_t& where) noexcept {
    if (placing_.exchange(true)) return;
    cpu_set_t now;
    if (!CPU_EQUAL(&where, &placed_) && sched_getaffinity(thread_, sizeof now, &now) == 0 &&
        CPU_EQUAL(&now, &placed_) && sched_setaffinity(thread_, sizeof where, &where) == 0) {
      placed_ = where;
    }
    placing_ = false;
  }

  std::atomic<unsigned> asleep_{};
  std::atomic<bool> placing_{};
  pid_t thread_{};
  cpu_set_t placed_{};
};

}  // namespace streamcopy::detail
