#include "staging/workers.hpp"

#include "staging/sleeper.hpp"
#include "support/config.hpp"
#include "support/waiting.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <system_error>
#include <vector>

namespace streamcopy::detail {

using namespace std::chrono_literals;

struct task_group::state {
  std::size_t count;
  std::function<void(std::size_t)> task;
  alignas(64) std::atomic<std::size_t> claimed{0};
  alignas(64) std::atomic<std::size_t> finished{0};
  std::atomic<unsigned> awaited{0};

  [[nodiscard]] bool handed_out() const noexcept { return claimed.load() >= count; }

  bool run_one() noexcept {
    const std::size_t i = claimed++;
    if (i >= count) return false;
    task(i);
    if (++finished == count && awaited.exchange(0) != 0) wake_sleepers_on(awaited);
    return true;
  }
};

namespace {

// Longer than the gap between a large call's chunks, and about what waking takes.
constexpr clock::duration long_spin = 100us;

/// Longer than the gap between a loop's calls. That of large ones may take in an allocation.
constexpr clock::duration gap_in_a_loop(std::size_t nbytes) {
  return std::clamp<clock::duration>(nbytes / mib * 10us, 30us, 2 * long_spin);
}

template <class Done>
bool spin_for(clock::duration limit, Done done) {
  for (const auto end = clock::now() + limit; !done(); cpu_relax()) {
    if (clock::now() > end) return false;
  }
  return true;
}

/// The groups with tasks left. It takes no lock to read, so a worker that loses its core holds up
/// nobody.
class task_board {
 public:
  /// If it is full, the group's caller does all of it.
  void add(const std::shared_ptr<task_group::state>& group) {
    for (slot& each : slots_) {
      if (each.open || each.readers != 0 || each.changing.exchange(true)) continue;
      const bool free = !each.open && each.readers == 0;
      if (free) {
        each.group = group;
        each.age = ++posts_;
        each.open = true;
        ++changes_;
      }
      each.changing = false;
      if (free) return;
    }
  }

  /// Runs the rest of the oldest group. False if there is none.
  bool work() noexcept {
    slot* oldest = nullptr;
    for (slot& each : slots_) {
      if (each.open && (oldest == nullptr || each.age < oldest->age)) oldest = &each;
    }
    if (oldest == nullptr) return false;
    ++oldest->readers;
    if (oldest->open) {
      while (oldest->group->run_one()) continue;
      oldest->open = false;
    }
    --oldest->readers;
    return true;
  }

  /// For a group that its caller has handed out, as no worker may come by to notice.
  void close(const task_group::state* group) noexcept {
    for (slot& each : slots_) {
      if (!each.open) continue;
      ++each.readers;
      if (each.open && each.group.get() == group) each.open = false;
      --each.readers;
    }
  }

  [[nodiscard]] std::size_t changes() const noexcept { return changes_; }

 private:
  struct slot {
    std::atomic<bool> open{};
    std::atomic<bool> changing{};
    std::atomic<unsigned> readers{};
    std::atomic<std::size_t> age{};
    std::shared_ptr<task_group::state> group;  // Replaced only while closed and unread.
  };

  std::array<slot, 64> slots_;
  std::atomic<std::size_t> posts_{0};
  alignas(64) std::atomic<std::size_t> changes_{0};
};

/// The process's CPUs, dealt out into a set for each thread that stages.
class cpu_shares {
 public:
  explicit cpu_shares(std::size_t threads) {
    const cpu_set_t all = process_cpus();
    sets_.resize(std::clamp<std::size_t>(CPU_COUNT(&all), 1, threads));
    for (std::size_t cpu = 0, dealt = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &all)) continue;
      set_of_[cpu] = static_cast<std::uint8_t>(dealt++ % sets_.size());
      CPU_SET(cpu, &sets_[set_of_[cpu]]);
    }
  }

  [[nodiscard]] std::size_t callers() const noexcept {
    return set_of_[static_cast<std::size_t>(sched_getcpu()) % CPU_SETSIZE];
  }

  /// The last set is for the worker whose own has the caller.
  [[nodiscard]] const cpu_set_t& for_worker(std::size_t rank, std::size_t callers) const noexcept {
    const std::size_t own = rank % std::max<std::size_t>(sets_.size() - 1, 1);
    return own == callers ? sets_.back() : sets_[own];
  }

 private:
  std::vector<cpu_set_t> sets_;
  std::array<std::uint8_t, CPU_SETSIZE> set_of_{};
};

class crew {
 public:
  task_board board;

  /// Returns how many workers the call may wake.
  std::size_t begin_call(std::size_t nbytes) {
    const std::size_t available = start();
    ++calls_;
    const auto now = clock::now();
    const clock::duration gap = now - last_call_end_.load();
    const bool in_a_loop = gap < gap_in_a_loop(nbytes);
    spin_after_call_ = in_a_loop ? gap_in_a_loop(nbytes) : 0us;
    const std::size_t useful =
        std::min((nbytes - 1) / (in_a_loop ? 32 * kib : 256 * kib), available);
    // Waking a worker costs some 30 us of CPU time. A further MiB repays that, and so does any call
    // while the program does little else: one thread takes 125 us a MiB.
    const bool dominates = gap < nbytes * 250us / mib;
    const std::size_t repaid =
        dominates ? useful : std::min(useful, std::max(nbytes / mib, 1UL) - 1);
    // Otherwise it may take 1% of a core, and a burst may use what a quiet time has left.
    constexpr clock::duration for_each = 3ms;
    const auto paid_until = std::max(paid_until_.load(), now - (64 * for_each));
    const std::size_t affordable = std::max<long>((now - paid_until) / for_each, 0);
    const std::size_t extra = std::min(affordable, useful - repaid);
    paid_until_ = paid_until + (extra * for_each);
    return repaid + extra;
  }

  void end_call() noexcept {
    last_call_end_ = clock::now();
    if (--calls_ == 0) to_wake_ = 0;
  }

  /// Returns how many there are to use.
  std::size_t start() {
    const std::size_t wanted = configured(setting::staging_threads) - 1;  // The caller works too.
    if (wanted_ == wanted) return std::min(wanted, started_.load());
    const std::scoped_lock lock{starting_};
    shares_ = &all_shares_.try_emplace(wanted, wanted + 1).first->second;
    wanted_ = wanted;
    try {
      for (; started_ < wanted; ++started_) {
        start_background_thread("sc-stage", [this, rank = started_.load()] { run(rank); });
      }
    } catch (const std::system_error&) {  // Out of threads: the caller does more of the work.
      return started_;
    }
    return wanted;
  }

  void wake(std::size_t count) noexcept {
    callers_set_ = shares_.load()->callers();
    to_wake_ = count;
    wake_some();
  }

  [[nodiscard]] std::size_t started() const noexcept { return started_; }

 private:
  /// Waking one takes 6 us in a virtual machine, so those that are woken wake the rest.
  void wake_some() noexcept {
    const std::size_t callers = callers_set_;
    for (std::size_t woken = 0, left = to_wake_; left > 0 && woken < 3; left = to_wake_) {
      if (!to_wake_.compare_exchange_weak(left, left - 1)) continue;
      // Counting from the caller keeps processes that share their CPUs apart.
      const std::size_t rank = (callers + left) % std::max<std::size_t>(wanted_, 1);
      woken += members_[rank].wake(shares_.load()->for_worker(rank, callers)) ? 1 : 0;
    }
  }

  /// One that spun on after a call could lose its core to the program, and then miss the next call:
  /// only a thread that sleeps can be woken.
  [[noreturn]] void run(std::size_t rank) {
    members_[rank].enrol();
    for (;; wake_some()) {
      const std::size_t seen = board.changes();
      const auto has_work = [&] { return rank < wanted_ && board.changes() != seen; };
      while (rank < wanted_ && board.work()) continue;
      spin_for(long_spin, [&] { return has_work() || calls_ == 0; });
      if (!spin_for(spin_after_call_, has_work)) members_[rank].sleep(has_work);
    }
  }

  std::array<sleeper, 256> members_;
  std::mutex starting_;
  std::map<std::size_t, cpu_shares> all_shares_;  // For each number of workers that was wanted.
  std::atomic<const cpu_shares*> shares_{};
  std::atomic<std::size_t> wanted_{0};
  std::atomic<std::size_t> started_{0};
  std::atomic<std::size_t> calls_{0};
  std::atomic<std::size_t> to_wake_{0};
  std::atomic<std::size_t> callers_set_{0};
  std::atomic<clock::duration> spin_after_call_{};
  std::atomic<clock::time_point> last_call_end_{};
  std::atomic<clock::time_point> paid_until_{};
};

crew& workers() { return immortal<crew>(); }

}  // namespace

task_group::task_group(std::size_t count, std::function<void(std::size_t)> task) {
  if (count == 1) task(0);
  if (count <= 1) return;
  state_ = std::make_shared<state>();
  state_->count = count;
  state_->task = std::move(task);
  workers().board.add(state_);
}

task_group& task_group::operator=(task_group&& other) noexcept {
  join();
  state_ = std::move(other.state_);
  return *this;
}

bool task_group::handed_out() const noexcept { return !state_ || state_->handed_out(); }

bool task_group::finished() const noexcept { return !state_ || state_->finished == state_->count; }

bool task_group::help() noexcept { return !handed_out() && state_->run_one(); }

void task_group::join() noexcept {
  if (!state_) return;
  while (help()) continue;
  workers().board.close(state_.get());
  // A task cannot be taken back, as its worker could touch the caller's memory after the call.
  if (!spin_for(long_spin, [this] { return finished(); })) {
    for (state_->awaited = 1; !finished();) sleep_on(state_->awaited, 1);
  }
  state_->task = nullptr;
  state_.reset();
}

helpers::helpers(std::size_t call_bytes)
    : could_use_some_{call_bytes > configured(setting::inline_size)} {
  if (could_use_some_) count_ = workers().begin_call(call_bytes);
  rouse();
}

helpers::~helpers() {
  if (could_use_some_) workers().end_call();
}

void helpers::rouse() {
  if (count_ == 0 || clock::now() - roused_ < long_spin / 2) return;
  workers().wake(count_);
  roused_ = clock::now();
}

std::size_t task_bytes(std::size_t nbytes) {
  if (nbytes <= configured(setting::inline_size)) return std::max<std::size_t>(nbytes, 1);
  const std::size_t share = divide_up(nbytes, configured(setting::staging_threads));
  return std::clamp(round_up(share, 4 * kib), 32 * kib, 256 * kib);
}

void start_workers() { workers().start(); }

std::size_t workers_started() noexcept { return workers().started(); }

}  // namespace streamcopy::detail
