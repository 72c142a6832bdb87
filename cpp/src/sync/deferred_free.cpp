#include "sync/deferred_free.hpp"

#include "driver/allocations.hpp"
#include "driver/wait_gate.hpp"
#include "support/config.hpp"
#include "support/waiting.hpp"
#include "sync/background.hpp"

#include <algorithm>
#include <list>
#include <set>

namespace streamcopy::detail {
namespace {

/// The part of an entry whose fence is an event that has yet to be recorded.
struct unrecorded {
  consumer_stream consumer;
  bool retry;
  owner memory;
  std::size_t nbytes;  // At least 16 KiB, which bounds the length of the list too.
};

struct entry : deferred_free {
  std::unique_ptr<unrecorded> late;

  [[nodiscard]] bool passed() const noexcept {
    return !fences.empty() && std::ranges::none_of(fences, &fence::pending);
  }
  [[nodiscard]] bool needs_event() const noexcept {
    if (!late || fences.empty()) return late != nullptr;
    const auto& [timeline, slot] = fences[0];
    return timeline && !timeline->closed && timeline->next() <= slot;
  }
};

using entries = std::list<entry>;

constexpr std::size_t most_stranded_bytes = 256 * mib;
std::atomic<std::size_t> stranded_at_most{0};
std::atomic<bool> any_to_retry{false};
std::atomic<unsigned> added_since_look{0};

struct deferred_list {
  std::mutex mutex;
  entries oldest_first;
  entries spare;  // So that a loop allocates no nodes.

  template <class Which>
  entries take(Which which, bool only_oldest = false) {
    entries taken;
    const std::scoped_lock lock{mutex};
    for (auto next = oldest_first.begin(); next != oldest_first.end();) {
      const auto each = next++;
      if (which(*each)) {
        taken.splice(taken.end(), oldest_first, each);
      } else if (only_oldest) {
        break;
      }
    }
    return taken;
  }

  void put_back(entries& taken) {
    const std::scoped_lock lock{mutex};
    for (const entry& each : taken) {
      if (!each.needs_event()) continue;
      if (each.late->retry) any_to_retry = true;
      if (!each.late->retry) stranded_at_most += each.late->nbytes;
    }
    oldest_first.splice(oldest_first.end(), taken);
    wake_poller();
  }

  /// Freeing may call the driver, so it happens outside the lock.
  void free(entries taken) {
    constexpr std::size_t most_spare = 2048;
    if (taken.empty()) return;
    for (entry& each : taken) each = {};
    const std::scoped_lock lock{mutex};
    if (spare.size() + taken.size() <= most_spare) spare.splice(spare.begin(), taken);
  }
};

deferred_list& deferred() { return immortal<deferred_list>(); }

}  // namespace

void deferred_free::add(const fence& end) {
  if (!end.pending()) return;
  const auto same = std::ranges::find(fences, end.on, &fence::on);
  if (same != fences.end()) {
    same->at = std::max(same->at, end.at);
  } else {
    fences.push_back(end);
  }
}

void free_after(deferred_free dropped) noexcept {
  if (std::ranges::none_of(dropped.fences, &fence::pending)) return;
  auto& [mutex, oldest_first, spare] = deferred();
  {
    const std::scoped_lock lock{mutex};
    if (spare.empty()) spare.emplace_back();
    static_cast<deferred_free&>(spare.front()) = std::move(dropped);
    oldest_first.splice(oldest_first.end(), spare, spare.begin());
    added_since_look.store(added_since_look + 1, std::memory_order_relaxed);
  }
  wake_poller();
}

void keep_until_next_event(consumer_stream consumer, bool retry, owner memory,
                           std::size_t nbytes) noexcept {
  entries added(1);
  if (const timeline_ptr& timeline = consumer.timeline) {
    added.front().fences.push_back({timeline, timeline->next()});
    timeline->slots_needed = timeline->next() + 1;
  }
  added.front().late = std::make_unique<unrecorded>(
      unrecorded{std::move(consumer), retry, std::move(memory), std::max(nbytes, 16 * kib)});
  deferred().put_back(added);
}

void free_what_has_passed() { deferred().free(deferred().take(std::mem_fn(&entry::passed))); }

void free_oldest() {
  if (added_since_look.load(std::memory_order_relaxed) < 32) return;
  added_since_look = 0;
  deferred().free(deferred().take(std::mem_fn(&entry::passed), true));
}

deferred_free take_deferred(const timeline_ptr& stream, std::size_t nbytes) {
  constexpr std::size_t blocks_ahead = 3;
  const std::size_t cache_bytes = configured(setting::device_cache);
  auto& [mutex, oldest_first, spare] = deferred();
  const std::scoped_lock lock{mutex};
  std::size_t backlog_bytes = 0;
  for (const entry& each : oldest_first) {
    if (each.reusable_on == stream) backlog_bytes += each.memory.size();
  }
  const bool far_ahead = backlog_bytes > cache_bytes && backlog_bytes / blocks_ahead >= nbytes;
  const auto can_wait_for = [&](const fence& end) {
    return end.on == stream || !end.pending() || (far_ahead && !end.on->behind_wait(end.at));
  };
  const std::size_t most_bytes = nbytes + (far_ahead ? nbytes : nbytes / 8);
  const auto found = std::ranges::find_if(oldest_first, [&](const entry& each) {
    return each.reusable_on == stream && each.memory.size() >= nbytes &&
           each.memory.size() <= most_bytes && std::ranges::all_of(each.fences, can_wait_for);
  });
  if (backlog_bytes == 0 || found == oldest_first.end()) return {};
  deferred_free taken = std::move(*found);
  spare.splice(spare.begin(), oldest_first, found);
  return taken;
}

bool has_deferred_events() noexcept {
  return any_to_retry.load(std::memory_order_relaxed) && driver_usable();
}

bool record_deferred_events() {
  if (!has_deferred_events() || on_background_thread()) return false;
  any_to_retry = false;
  entries ours = deferred().take([](const entry& each) {
    if (!each.needs_event() || !each.late->retry) return false;
    if (each.late->consumer.is_for_this_thread()) return true;
    any_to_retry = true;
    return false;
  });
  bool again = false;
  for (entry& each : ours) {
    if (!each.needs_event()) continue;  // An earlier entry had the same stream.
    auto [end, retry] = each.late->consumer.record();
    if (end) each.fences = {*std::move(end)};
    each.late->retry = retry;
    again = again || (retry && each.needs_event());
  }
  deferred().put_back(ours);
  return again;
}

bool too_much_is_stranded() {
  if (stranded_at_most <= most_stranded_bytes) return false;
  const std::scoped_lock lock{deferred().mutex};
  const stream_timeline* newest = nullptr;
  std::size_t total = 0;
  for (auto each = deferred().oldest_first.rbegin(); each != deferred().oldest_first.rend();
       ++each) {
    if (!each->needs_event() || each->late->retry) continue;
    // A loop's consumer always has the arrays of its last step, until its next one.
    const consumer_stream& consumer = each->late->consumer;
    if (newest == nullptr && !consumer.owner) newest = consumer.timeline.get();
    if (newest == nullptr || consumer.timeline.get() != newest) total += each->late->nbytes;
  }
  stranded_at_most = total;
  return total > most_stranded_bytes;
}

void drain_consumers() {
  entries waiting = deferred().take([](const entry& each) { return each.late != nullptr; });
  try {
    std::set<int> devices;
    for (const entry& each : waiting) devices.insert(each.late->consumer.device);
    const auto captures = [](int device) {
      return known_captures > 0 || is_capturing(stream_ref::from_integer(0), device);
    };
    if (std::ranges::any_of(devices, captures)) return deferred().put_back(waiting);
    for (const int device : devices) drain_device(device);
  } catch (const std::exception&) {
    deferred().put_back(waiting);
    throw;
  }
}

}  // namespace streamcopy::detail
