#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>

namespace streamcopy::detail {

using clock = std::chrono::steady_clock;

inline void cpu_relax() noexcept {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Runs the installed interrupt check, at most once every few milliseconds.
class interrupt_poll {
 public:
  void operator()();

 private:
  clock::time_point last_{};
};

/// Keeps a loop over millions of cheap steps interruptible.
class long_loop {
 public:
  void step(unsigned count = 1) {
    steps_ += count;
    if (steps_ % 16384 < count) interrupt_();
  }

 private:
  unsigned steps_{};
  interrupt_poll interrupt_;
};

/// Paces a polling loop: it spins at first, then sleeps for a small share of the time waited.
class backoff {
 public:
  void pause();
  [[nodiscard]] clock::duration waited() const { return clock::now() - start_; }

 private:
  clock::time_point start_{clock::now()};
  interrupt_poll interrupt_;
};

/// What a background thread sleeps on. Raising it again costs one load.
class wake_flag {
 public:
  void raise() noexcept {
    // Not relaxed: on Arm it could then pass the unlock that published the work.
    if (raised_.load() || raised_.exchange(true)) return;
    const std::scoped_lock lock{mutex_};
    woken_.notify_one();
  }
  void lower() noexcept { raised_ = false; }

  void wait() {
    std::unique_lock lock{mutex_};
    woken_.wait(lock, [&] { return raised_.load(); });
  }
  [[nodiscard]] bool wait_for(clock::duration longest) {
    std::unique_lock lock{mutex_};
    return woken_.wait_for(lock, longest, [&] { return raised_.load(); });
  }

 private:
  std::atomic<bool> raised_{};
  std::mutex mutex_;
  std::condition_variable woken_;
};

/// Starts a thread that never ends and takes no asynchronous signal.
void start_background_thread(const char* name, std::function<void()> body);

/// The kernel's number for this thread. That of the main thread is the process's.
[[nodiscard]] int thread_number() noexcept;

/// Whether this is such a thread, or one that `set_background_thread` was called on.
[[nodiscard]] bool on_background_thread() noexcept;
void set_background_thread() noexcept;

}  // namespace streamcopy::detail
