#pragma once

#include "support/basics.hpp"

#include <sys/types.h>

#include <atomic>

namespace streamcopy::detail {

/// Sleeps until `word` is woken, unless it no longer holds `seen`. Unlike `atomic::wait`, it does
/// not yield first, which on a busy core costs a whole time slice.
void sleep_on(std::atomic<unsigned>& word, unsigned seen) noexcept;
void wake_sleepers_on(std::atomic<unsigned>& word) noexcept;

/// A worker thread, as seen by those who wake it.
///
/// When no core is idle, as after PyTorch has used its threads, Linux puts a woken thread on the
/// waker's own core, where the two only take turns. So the waker first bars it from that core.
class alignas(64) sleeper : immovable {
 public:
  /// The worker's first call.
  void enrol() noexcept;

  /// For the worker. It returns at once if `has_work`, which is asked once a waker would see it.
  template <class HasWork>
  void sleep(HasWork has_work) noexcept {
    asleep_ = 1;
    if (has_work()) asleep_ = 0;
    while (asleep_ != 0) sleep_on(asleep_, 1);
  }

  void wake() noexcept;

  /// Lets it use the caller's core again.
  void unbar() noexcept { bar_from(-1); }

 private:
  void bar_from(int cpu) noexcept;

  std::atomic<unsigned> asleep_{};
  std::atomic<pid_t> thread_{};
  std::atomic<bool> changing_{};
  int barred_{-1};
};

}  // namespace streamcopy::detail
