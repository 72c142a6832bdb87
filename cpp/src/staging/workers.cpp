#include "staging/workers.hpp"

#include "staging/sleeper.hpp"
#include "support/config.hpp"
#include "support/waiting.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <system_error>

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
constexpr clock::duration short_spin = 20us;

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

class crew {
 public:
  task_board board;
  std::atomic<clock::time_point> last_call_end{};
  std::atomic<clock::duration> linger{short_spin};

  /// Returns how many there are to use.
  std::size_t start() {
    const std::size_t wanted = configured(setting::staging_threads) - 1;  // The caller works too.
    if (wanted_.exchange(wanted) == wanted) return std::min(wanted, started_.load());
    const std::scoped_lock lock{starting_};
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
    for (std::size_t rank = 0; rank < count; ++rank) members_[rank].wake();
  }

  void unbar() noexcept {
    for (std::size_t rank = 0; rank < started_; ++rank) members_[rank].unbar();
  }

  [[nodiscard]] std::size_t started() const noexcept { return started_; }

 private:
  [[noreturn]] void run(std::size_t rank) {
    members_[rank].enrol();
    for (;;) {
      const std::size_t seen = board.changes();
      const auto has_work = [&] { return rank < wanted_ && board.changes() != seen; };
      while (rank < wanted_ && board.work()) continue;
      if (!spin_for(linger, has_work)) members_[rank].sleep(has_work);
    }
  }

  std::array<sleeper, 256> members_;
  std::mutex starting_;
  std::atomic<std::size_t> wanted_{0};
  std::atomic<std::size_t> started_{0};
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
  // A task cannot be taken back, as its worker could touch the caller's memory after the call. If
  // that worker has lost its core, it can have this one.
  if (!spin_for(long_spin, [this] { return finished(); })) {
    workers().unbar();
    for (state_->awaited = 1; !finished();) sleep_on(state_->awaited, 1);
  }
  state_->task = nullptr;
  state_.reset();
}

helpers::helpers(std::size_t call_bytes)
    : count_{0}, could_use_some_{call_bytes > configured(setting::inline_size)} {
  if (!could_use_some_) return;
  // A worker costs some 50 us of CPU time to wake, and may arrive as late. Each MiB repays one. A
  // smaller share does if more calls follow at once, and is affordable if calls are rare.
  const clock::duration gap = clock::now() - workers().last_call_end.load();
  const bool in_a_run = gap < long_spin;
  const std::size_t repaid = (call_bytes - 1) / (in_a_run ? 32 * kib : mib);
  const std::size_t affordable =
      std::min<std::size_t>((call_bytes - 1) / (256 * kib), gap / 1500us);
  count_ = std::min(std::max(repaid, affordable), workers().start());
  workers().linger = in_a_run || call_bytes > 4 * mib ? long_spin : short_spin;
  rouse();
}

helpers::~helpers() {
  if (could_use_some_) workers().last_call_end = clock::now();
}

void helpers::rouse() const {
  if (count_ > 0) workers().wake(count_);
}

std::size_t task_bytes(std::size_t nbytes) {
  if (nbytes <= configured(setting::inline_size)) return std::max<std::size_t>(nbytes, 1);
  const std::size_t share = divide_up(nbytes, configured(setting::staging_threads));
  return std::clamp(round_up(share, 4 * kib), 32 * kib, 256 * kib);
}

void start_workers() { workers().start(); }

std::size_t workers_started() noexcept { return workers().started(); }

}  // namespace streamcopy::detail
