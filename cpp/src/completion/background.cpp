#include "completion/background.hpp"

#include "completion/takers.hpp"
#include "support/waiting.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <iterator>
#include <thread>
#include <unordered_map>

namespace streamcopy::detail {
namespace {

using namespace std::chrono_literals;

std::atomic<std::size_t> pending{0};
std::atomic<bool> stopping{false};
std::atomic<int> busy_threads{0};

// Keeps the threads out of the driver while it unloads. Whatever is still held then leaks.
void stop_at_exit() {
  stopping = true;
  const auto deadline = clock::now() + 1s;
  while (!forked_after_use() && busy_threads > 0 && clock::now() < deadline) {
    std::this_thread::sleep_for(100us);
  }
}

constexpr std::uint64_t first_private_id = std::uint64_t{1} << 63;

enum class lanes : std::uint8_t { all, unattended };

class poller {
 public:
  std::shared_ptr<lane> find(const stream_scope& stream, std::uint64_t id) {
    {
      const std::scoped_lock lock{mutex_};
      if (const auto known = lanes_.find(id); known != lanes_.end()) return known->second;
    }
    start_background();
    auto fresh = std::make_shared<lane>(event_pool::of(stream));
    if (stream.ref().integer() == per_thread_handle && id < first_private_id) {
      adopt_per_thread_lane(fresh, stream.device());
    }
    const std::scoped_lock lock{mutex_};
    return lanes_.try_emplace(id, std::move(fresh)).first->second;
  }

  void wake() {
    if (awake_.load() || awake_.exchange(true)) return;
    {
      const std::scoped_lock lock{mutex_};
    }
    woken_.notify_one();
  }

  void hurry() {
    if (hurried_.exchange(true)) return;
    {
      const std::scoped_lock lock{mutex_};
    }
    woken_.notify_one();
  }

  /// Returns whether anything is still pending.
  bool collect(lanes which) {
    std::vector<std::shared_ptr<lane>> busy;
    {
      const std::scoped_lock lock{mutex_};
      std::erase_if(lanes_, [&](const auto& each) {
        const bool unused = each.second.use_count() == 1;
        if (each.second->empty()) return unused;
        busy.push_back(each.second);
        return false;
      });
    }
    for (const auto& each : busy) {
      try {
        if (which == lanes::all || !each->kept_up()) each->collect();
      } catch (const std::exception&) {  // One stream's trouble must not hold up the others.
        continue;
      }
    }
    return !busy.empty();
  }

  std::vector<point> newest() {
    std::vector<point> points;
    const std::scoped_lock lock{mutex_};
    for (const auto& [id, each] : lanes_) {
      if (!each->empty()) points.push_back({each, each->next() - 1});
    }
    return points;
  }

  [[noreturn]] void run() {
    for (;;) {
      {
        std::unique_lock lock{mutex_};
        woken_.wait(lock, [&] { return awake_.load(); });
      }
      // Slow down while nothing is added, as behind a long kernel.
      for (clock::duration pause = 500us; !stopping;
           pause = std::min<clock::duration>(pause * 5 / 4, 4ms)) {
        {
          std::unique_lock lock{mutex_};
          woken_.wait_for(lock, pause, [&] { return hurried_.load(); });
        }
        if (awake_.exchange(false)) pause = std::min<clock::duration>(pause, 400us);
        if (hurried_.exchange(false)) pause = 20us;
        bool more = true;
        unless_exiting([&] { more = collect(lanes::unattended); });
        if (!more && !awake_) break;
      }
      while (stopping) std::this_thread::sleep_for(1h);
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable woken_;
  std::atomic<bool> awake_{false};
  std::atomic<bool> hurried_{false};
  std::unordered_map<std::uint64_t, std::shared_ptr<lane>> lanes_;
};

class releaser {
 public:
  void add(std::vector<owner> owners, std::size_t finished) {
    {
      const std::scoped_lock lock{mutex_};
      std::ranges::move(owners, std::back_inserter(owners_));
      finished_ += finished;
    }
    woken_.notify_one();
  }

  [[noreturn]] void run() {
    for (std::vector<owner> batch;;) {
      std::size_t finished = 0;
      {
        std::unique_lock lock{mutex_};
        woken_.wait(lock, [&] { return !owners_.empty(); });
        batch.swap(owners_);
        finished = std::exchange(finished_, 0);
      }
      while (!unless_exiting([&] { batch.clear(); })) std::this_thread::sleep_for(1ms);
      pending -= finished;
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<owner> owners_;
  std::size_t finished_{};
};

struct quick_release {
  void (*release)(void*) noexcept;

  void operator()(void* object) const noexcept { release(object); }
};

}  // namespace

bool unless_exiting(const std::function<void()>& work) noexcept {
  ++busy_threads;
  bool ran = false;
  try {
    if (!stopping) {
      const relaxed_mode relaxed;
      work();
      ran = true;
    }
  } catch (...) {  // The driver hiccupped. Nothing is released, and the caller tries again.
    ran = false;
  }
  --busy_threads;
  return ran;
}

void start_background() {
  [[maybe_unused]] static const bool releasing = [] {
    start_background_thread("sc-release", [] { immortal<releaser>().run(); });
    return std::atexit(stop_at_exit) == 0;
  }();
  [[maybe_unused]] static const bool polling = [] {
    start_background_thread("sc-poll", [] { immortal<poller>().run(); });
    return true;
  }();
}

std::shared_ptr<lane> lane_of(const stream_scope& stream) {
  return immortal<poller>().find(stream, stream.id());
}

std::shared_ptr<lane> private_lane(const stream_scope& stream) {
  static std::atomic<std::uint64_t> next{first_private_id};
  return immortal<poller>().find(stream, next++);
}

void wake_poller() { immortal<poller>().wake(); }

void hurry_poller() { immortal<poller>().hurry(); }

void collect_all() { immortal<poller>().collect(lanes::all); }

std::vector<point> newest_points() { return immortal<poller>().newest(); }

void release_later(std::vector<owner> owners, std::size_t finished) {
  std::erase_if(owners, [](const owner& each) { return std::get_deleter<quick_release>(each); });
  if (owners.empty()) {
    pending -= finished;
  } else {
    immortal<releaser>().add(std::move(owners), finished);
  }
}

void release_later(owner held, std::size_t finished) {
  std::vector<owner> owners;  // An initializer list would keep a reference on this thread.
  owners.push_back(std::move(held));
  release_later(std::move(owners), finished);
}

void count_pending() noexcept { ++pending; }

std::size_t pending_count() noexcept { return pending; }

}  // namespace streamcopy::detail

streamcopy::owner streamcopy::quick_owner(void* object, void (*release)(void*) noexcept) {
  return {object, detail::quick_release{release}};
}
