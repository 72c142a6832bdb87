#include "support/waiting.hpp"

#include "support/cpus.hpp"

#include <streamcopy/detail/hooks.hpp>

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <memory>
#include <thread>
#include <utility>

namespace streamcopy {
namespace {
std::atomic<void (*)()> interrupt_check{nullptr};
thread_local bool in_background = false;
}  // namespace

void detail::set_interrupt_check(void (*check)()) { interrupt_check = check; }

namespace detail {

using namespace std::chrono_literals;

void interrupt_poll::operator()() {
  const auto now = clock::now();
  if (last_ == clock::time_point{}) last_ = now;
  if (now - last_ < 15ms) return;
  if (auto* check = interrupt_check.load()) check();
  last_ = clock::now();
}

void backoff::pause() {
  const auto so_far = waited();
  // A sleep overshoots by 50 us or more, which is a whole chunk. On a busy core a yield costs
  // milliseconds, so it is only for a machine where what we wait for may need this core.
  static const bool few_cores = std::thread::hardware_concurrency() < 4;
  if (so_far < 2ms) {
    few_cores&& so_far > 20us ? std::this_thread::yield() : cpu_relax();
  } else {
    interrupt_();
    std::this_thread::sleep_for(std::min<clock::duration>(so_far / 64, 1ms));
  }
}

void start_background_thread(const char* name, std::function<void()> body) {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  const auto restore = [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restored{&before};
  // It would otherwise share one core with a creator that OpenMP has bound.
  std::thread{[name, cpus = process_cpus(), body = std::move(body)] {
    sched_setaffinity(0, sizeof cpus, &cpus);
    pthread_setname_np(pthread_self(), name);
    set_background_thread();
    body();
  }}.detach();
}

int thread_number() noexcept { return static_cast<int>(syscall(SYS_gettid)); }  // For glibc 2.28.

bool on_background_thread() noexcept { return in_background; }

void set_background_thread() noexcept { in_background = true; }

}  // namespace detail
}  // namespace streamcopy
