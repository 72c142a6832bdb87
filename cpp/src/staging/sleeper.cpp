#include "staging/sleeper.hpp"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#include "support/waiting.hpp"

#include <climits>

namespace streamcopy::detail {

void sleep_on(std::atomic<unsigned>& word, unsigned seen) noexcept {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
}

void wake_sleepers_on(std::atomic<unsigned>& word) noexcept {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

void sleeper::enrol() noexcept { thread_ = thread_number(); }

void sleeper::wake() noexcept {
  if (asleep_ == 0) return;
  bar_from(sched_getcpu());
  if (asleep_.exchange(0) != 0) wake_sleepers_on(asleep_);
}

void sleeper::bar_from(int cpu) noexcept {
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

}  // namespace streamcopy::detail
