#include "runtime/turns.hpp"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

namespace bindings {
namespace {

using steady = std::chrono::steady_clock;

// A step of a tight loop. It leaves out the GIL's own cost, which grows with the crowd.
constexpr std::chrono::microseconds longest_gap{20};
constexpr std::chrono::microseconds longest_work{40};
constexpr std::chrono::microseconds longest_step = longest_gap + longest_work;
constexpr unsigned steps_in_a_loop = 8;
constexpr std::chrono::milliseconds longest_turn{2};

// Guarded by the GIL. A lone thread reads no clock.
pthread_t last_caller;
unsigned crowded_calls_left = 0;

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): `constinit` rules that out.
constinit thread_local steady::time_point resumed;
thread_local unsigned tight_steps = 0;

std::atomic<pthread_t> in_turn;
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
constinit std::atomic<steady::time_point> last_tight_step;
std::atomic<unsigned> wanting_gil;

/// First come, first served: a mutex would let the thread whose turn has just ended back in.
struct waiter {
  std::condition_variable woken;
  waiter* behind{};
};
std::mutex line_mutex;
waiter* line_front = nullptr;
waiter* line_back = nullptr;

void wait_in_line() noexcept {
  waiter me;
  std::unique_lock lock{line_mutex};
  (line_front != nullptr ? line_back->behind : line_front) = &me;
  line_back = &me;
  me.woken.wait(lock, [&] { return line_front == &me; });
  const steady::time_point end = steady::now() + longest_turn;
  const auto taken = [] {
    return wanting_gil > 0 || steady::now() < last_tight_step.load() + longest_step;
  };
  while (taken() && steady::now() < end) me.woken.wait_for(lock, longest_step);
  in_turn = pthread_self();
  last_tight_step = steady::now();
  line_front = me.behind;
  if (line_front != nullptr) line_front->woken.notify_one();
}

}  // namespace

turn::turn() noexcept {
  if (last_caller != pthread_self()) crowded_calls_left = 1024;
  last_caller = pthread_self();
  crowded_ = crowded_calls_left > 0;
  if (!crowded_) return;
  --crowded_calls_left;
  if (steady::now() - resumed > longest_gap) tight_steps = 0;
}

turn::~turn() {
  if (!wants_gil_) return;
  --wanting_gil;
  resumed = steady::now();
}

void turn::wait_in_crowd(steady::time_point began) noexcept {
  const steady::time_point now = steady::now();
  tight_steps = now - began < longest_work ? tight_steps + 1 : 0;
  if (tight_steps >= steps_in_a_loop && (in_turn != pthread_self() || wanting_gil > 0)) {
    wait_in_line();
  } else if (tight_steps > 1) {
    last_tight_step.store(now, std::memory_order_relaxed);
  }
  wants_gil_ = true;
  ++wanting_gil;
}

}  // namespace bindings
