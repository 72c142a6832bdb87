#pragma once

#include "support/basics.hpp"
#include "support/waiting.hpp"

#include <linux/futex.h>
#include <sched.h>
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
/// When no core is idle, as after PyTorch has used its threads, Linux puts a woken thread on the
/// waker's own core, where the two only take turns. So the waker first bars it from that core.
class alignas(64) sleeper : immovable {
 public:
  /// The worker's first call.
  void enrol() noexcept { thread_ = thread_number(); }

  /// For the worker. It returns at once if `has_work`, which is asked once a waker would see it.
  template <class HasWork>
  void sleep(HasWork has_work) noexcept {
    asleep_ = 1;
    if (has_work()) asleep_ = 0;
    while (asleep_ != 0) sleep_on(asleep_, 1);
  }

  void wake() noexcept {
    if (asleep_ == 0) return;
    bar_from(sched_getcpu());
    if (asleep_.exchange(0) != 0) wake_sleepers_on(asleep_);
  }

  /// Lets it use the caller's core again.
  void unbar() noexcept { bar_from(-1); }

 private:
  void bar_from(int cpu) noexcept {
    if (thread_ == 0 || changing_.exchange(true)) return;
    cpu_set_t allowed;
    if (cpu != barred_ && sched_getaffinity(thread_, sizeof allowed, &allowed) == 0) {
      if (barred_ >= 0) CPU_SET(barred_, &allowed);
      const bool bars = cpu >= 0 && CPU_ISSET(cpu, &allowed) && CPU_COUNT(&allowed) > 1;
      if (bars) CPU_CLR(cpu, &allowed);
      if (sched_setaffinity(thread_, sizeof allowed, &allowed) == 0) barred_ = bars ? cpu : -1;
    }
    changing_ = false;
  }

  std::atomic<unsigned> asleep_{};
  std::atomic<pid_t> thread_{};
  std::atomic<bool> changing_{};
  int barred_{-1};
};

}  // namespace streamcopy::detail
