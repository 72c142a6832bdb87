#include "staging/workers.hpp"

#include "support/basics.hpp"
#include "support/config.hpp"
#include "support/waiting.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

namespace streamcopy::detail {

struct task_group::state {
  std::size_t count;
  std::function<void(std::size_t)> task;
  alignas(64) std::atomic<std::size_t> claimed{0};
  alignas(64) std::atomic<std::size_t> finished{0};

  [[nodiscard]] bool handed_out() const noexcept { return claimed.load() >= count; }

  void work() noexcept {
    for (std::size_t i = claimed++; i < count; i = claimed++) {
      task(i);
      ++finished;
    }
  }
};

namespace {

/// Spins, but lets a thread that shares the CPU run.
template <class Done>
void spin_until(Done done) {
  for (unsigned turns = 1; !done(); ++turns) {
    if (turns % 256 == 0) std::this_thread::yield();
    cpu_relax();
  }
}

/// For a few instructions that all workers reach at once, where a mutex would put them to sleep.
class spin_lock {
 public:
  void lock() noexcept {
    spin_until([&] { return !held_.load(std::memory_order_relaxed) && !held_.exchange(true); });
  }
  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

class crew {
 public:
  void start() {
    const std::size_t wanted = configured(setting::staging_threads) - 1;  // The caller works too.
    if (wanted_.load() == wanted) return;
    const std::scoped_lock lock{sleep_mutex_};
    try {
      for (; started_ < wanted; ++started_) {
        start_background_thread("sc-stage", [this, rank = started_.load()] { run(rank); });
      }
    } catch (const std::system_error&) {  // Out of threads: the caller does more of the work.
      wanted_ = started_.load();
    }
    wanted_ = std::min(wanted, started_.load());
    resized_.notify_all();
  }

  void post(std::shared_ptr<task_group::state> group) {
    start();
    if (wanted_ == 0) return;
    {
      const std::scoped_lock lock{queue_lock_};
      drop_handed_out();
      queue_.push_back(std::move(group));
    }
    ++posts_;
    if (sleepers_ == 0) return;
    {
      const std::scoped_lock lock{sleep_mutex_};
    }
    posted_.notify_all();
  }

  [[nodiscard]] std::size_t started() const noexcept { return started_; }

 private:
  void drop_handed_out() {
    while (!queue_.empty() && queue_.front()->handed_out()) queue_.pop_front();
  }

  std::shared_ptr<task_group::state> next() {
    const std::scoped_lock lock{queue_lock_};
    drop_handed_out();
    return queue_.empty() ? nullptr : queue_.front();
  }

  [[noreturn]] void run(std::size_t rank) {
    for (;;) {
      if (rank >= wanted_) {
        std::unique_lock lock{sleep_mutex_};
        resized_.wait(lock, [&] { return rank < wanted_; });
      }
      const std::size_t seen = posts_;
      while (const auto group = next()) group->work();
      // Waking takes longer than a task does, so stay up for the next chunk or the next call.
      const auto bedtime = clock::now() + std::chrono::microseconds{200};
      spin_until([&] { return posts_ != seen || clock::now() > bedtime; });
      if (posts_ != seen) continue;
      std::unique_lock lock{sleep_mutex_};
      ++sleepers_;
      posted_.wait(lock, [&] { return posts_ != seen; });
      --sleepers_;
    }
  }

  spin_lock queue_lock_;
  std::deque<std::shared_ptr<task_group::state>> queue_;
  std::mutex sleep_mutex_;
  std::condition_variable posted_;
  std::condition_variable resized_;
  std::atomic<std::size_t> posts_{0};
  std::atomic<std::size_t> sleepers_{0};
  std::atomic<std::size_t> wanted_{0};
  std::atomic<std::size_t> started_{0};
};

}  // namespace

task_group::task_group(std::size_t count, std::function<void(std::size_t)> task) {
  if (count == 1) task(0);
  if (count <= 1) return;
  auto group = std::make_shared<state>();
  group->count = count;
  group->task = std::move(task);
  immortal<crew>().post(group);
  state_ = std::move(group);
}

task_group& task_group::operator=(task_group&& other) noexcept {
  join();
  state_ = std::move(other.state_);
  return *this;
}

void task_group::join() noexcept {
  if (!state_) return;
  state_->work();
  spin_until([&] { return state_->finished == state_->count; });
  state_.reset();
}

std::size_t task_bytes(std::size_t nbytes) {
  if (nbytes <= configured(setting::inline_size)) return std::max<std::size_t>(nbytes, 1);
  const std::size_t share = divide_up(nbytes, configured(setting::staging_threads));
  return std::clamp(round_up(share, 4 * kib), 32 * kib, 256 * kib);
}

void start_workers() { immortal<crew>().start(); }

std::size_t workers_started() noexcept { return immortal<crew>().started(); }

}  // namespace streamcopy::detail
