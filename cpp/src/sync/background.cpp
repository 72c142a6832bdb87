#include "sync/background.hpp"

#include "support/waiting.hpp"
#include "sync/consumers.hpp"
#include "sync/deferred_free.hpp"

#include <algorithm>
#include <cstdlib>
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

struct poller {
  std::mutex mutex;
  std::unordered_map<std::uint64_t, timeline_ptr> by_stream_id;
  wake_flag needed;
  wake_flag hurried;

  /// Waking it costs a caller more than a small copy does, so it stays up between a loop's calls.
  void poll_until_idle() {
    constexpr auto longest_pause = 2ms;
    constexpr auto stays_up = 100ms;
    clock::duration pause = 500us;
    for (auto last_work = clock::now(); !stopping && clock::now() < last_work + stays_up;) {
      const bool hurry = hurried.wait_for(pause);
      if (hurry) hurried.lower();
      pause = hurry ? 20us : std::min<clock::duration>(pause * 5 / 4, longest_pause);
      if (!newest_fences().empty()) last_work = clock::now();
      unless_exiting(collect_all);
    }
  }

  [[noreturn]] void run() {
    for (;;) {
      needed.wait();
      poll_until_idle();
      while (stopping) std::this_thread::sleep_for(1h);
      needed.lower();
      if (!newest_fences().empty()) needed.raise();
      unless_exiting(collect_all);
    }
  }
};

struct releaser {
  std::mutex mutex;
  std::vector<owner> owners;
  std::size_t finished{};
  wake_flag needed;

  [[noreturn]] void run() {
    for (;;) {
      needed.wait();
      needed.lower();
      std::unique_lock lock{mutex};
      auto batch = std::exchange(owners, {});
      const std::size_t count = std::exchange(finished, 0);
      lock.unlock();
      while (!unless_exiting([&] { batch.clear(); })) std::this_thread::sleep_for(1ms);
      pending -= count;
    }
  }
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

timeline_ptr timeline_of(stream_ref stream, std::uint64_t id, context_handle context) {
  auto& all = immortal<poller>();
  if (const std::scoped_lock lock{all.mutex}; all.by_stream_id.contains(id)) {
    return all.by_stream_id[id];
  }
  start_background();
  auto fresh = std::make_shared<stream_timeline>(context_state::of(context), current_device());
  if (stream.integer() == per_thread_handle) close_at_thread_exit(fresh);
  const std::scoped_lock lock{all.mutex};
  return all.by_stream_id.try_emplace(id, std::move(fresh)).first->second;
}

void wake_poller() { immortal<poller>().needed.raise(); }

void hurry_poller() { immortal<poller>().hurried.raise(); }

std::vector<fence> newest_fences() {
  std::vector<fence> found;
  auto& all = immortal<poller>();
  const std::scoped_lock lock{all.mutex};
  std::erase_if(all.by_stream_id, [&](const auto& entry) {
    const timeline_ptr& each = entry.second;
    const bool unused = each.use_count() == 1;
    const auto last = each->last_pending();
    if (last) found.push_back({each, *last});
    return unused && !last;
  });
  return found;
}

void collect_all() {
  for (const fence& each : newest_fences()) {
    try {
      each.on->collect();
    } catch (const std::exception&) {  // One stream's trouble must not hold up the others.
      continue;
    }
  }
  free_what_has_passed();
}

void release_later(std::span<owner> owners, std::size_t finished) {
  for (owner& each : owners) {
    if (is_quick(each)) each.reset();
  }
  if (std::ranges::all_of(owners, [](const owner& each) { return each.use_count() == 0; })) {
    pending -= finished;
    return;
  }
  auto& queue = immortal<releaser>();
  {
    const std::scoped_lock lock{queue.mutex};
    std::ranges::move(owners, std::back_inserter(queue.owners));
    queue.finished += finished;
  }
  queue.needed.raise();
}

void count_pending() noexcept { ++pending; }

std::size_t pending_count() noexcept { return pending; }

}  // namespace streamcopy::detail
