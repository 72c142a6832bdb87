#include "completion/lane.hpp"

#include "completion/background.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace streamcopy::detail {
namespace {

template <class T>
void append(std::vector<T>& list, std::vector<T>& more) {
  std::ranges::move(more, std::back_inserter(list));
}

}  // namespace

lane::ticket lane::record(stream_handle stream, holdings& what, bool counted) {
  event_handle event = events_.take();
  const ticket earlier = next_;
  if (const auto result = record_event(event, stream); !result.ok()) {
    events_.give(event);
    fail(result);
  }
  return adopt(event, earlier, what, counted);
}

lane::ticket lane::adopt(event_handle event, ticket earlier, holdings& what, bool counted) {
  ticket added = 0;
  {
    const std::scoped_lock lock{mutex_};
    entries_.emplace_back(entry{event, earlier, {}, counted}).what = std::move(what);
    if (counted) count_pending();
    added = next_++;
  }
  wake_poller();
  return added;
}

lane::entry* lane::find(ticket which) {
  if (which < first_) return nullptr;
  entry& found = entries_[which - first_];
  return found.event != nullptr ? &found : nullptr;
}

bool lane::passed(ticket which) {
  event_handle event = nullptr;
  {
    const std::scoped_lock lock{mutex_};
    const entry* found = find(which);
    if (found == nullptr) return true;
    event = found->event;
  }
  // If the event is reused meanwhile, the entry was retired already and any answer is harmless.
  const driver_result result = query_event(event);
  if (result.code == driver_result::not_ready) return false;
  if (!result.ok() && !ends_context(result.code)) fail(result);
  retire(which, result);
  return true;
}

void lane::retire(ticket which, driver_result outcome) {
  additions due;
  std::size_t finished = 0;
  {
    const std::scoped_lock lock{mutex_};
    entry* last = find(which);
    if (last == nullptr) return;
    ticket first = first_;
    if (!outcome.ok()) {
      failed_from_ = std::min(failed_from_, first);
      failure_ = outcome;
    }
    const auto keep = [count = which - first + 1](auto& list, auto& item) {
      if (!item) return;
      if (list.empty()) list.reserve(count);
      list.push_back(std::move(item));
    };
    const auto take = [&](entry& each) {
      if (each.event == nullptr) return;
      parked_.push_back(std::exchange(each.event, nullptr));
      keep(due.held, each.what.held);
      keep(due.memory, each.memory);
      each.what.scratch.reset();  // Here, so that whoever sees `passed` also sees it gone.
      finished += each.counted ? 1 : 0;
      if (const auto more = std::move(each.more)) {
        append(due.held, more->held);
        append(due.memory, more->memory);
        append(due.next, more->next);
      }
    };
    for (ticket each = first; each < last->earlier; ++each) take(entries_[each - first]);
    take(*last);
    for (; !entries_.empty() && entries_.front().event == nullptr; ++first) entries_.pop_front();
    first_ = first;
    if (borrowers_ == 0) events_.give_all(parked_);
  }
  for (const auto& next : due.next) next();
  due.memory.clear();
  release_later(std::move(due.held), finished);
}

void lane::collect() {
  ticket low = first_;
  ticket high = next_;
  if (low == high) return;
  if (!passed(--high)) {
    if (!passed(low)) return;
    while (high - low > 1) {
      const ticket middle = low + ((high - low) / 2);
      (passed(middle) ? low : high) = middle;
    }
  }
  // Entries from other threads that the search could not vouch for.
  for (low = first_; low < high && passed(low);) low = first_;
}

void lane::keep_up(ticket latest) noexcept {
  constexpr ticket period = 32;  // A query costs nearly as much as a copy.
  constexpr ticket lag = 6;      // The newest ones are still in flight.
  if (latest % period != period - 1) return;
  try {
    if (passed(latest - lag)) kept_up_ = true;
  } catch (const std::exception&) {  // The poller tries again.
    return;
  }
}

driver_result lane::outcome(ticket which) {
  const std::scoped_lock lock{mutex_};
  return which < failed_from_ ? driver_result{} : failure_;
}

void lane::order(stream_handle waiter, ticket which) {
  std::unique_lock lock{mutex_};
  const entry* found = find(which);
  if (found == nullptr) return;
  event_handle event = found->event;
  ++borrowers_;
  lock.unlock();
  const driver_result result = wait_for_event(waiter, event);
  lock.lock();
  if (--borrowers_ == 0) events_.give_all(parked_);
  lock.unlock();
  require(result);
}

void lane::hold(ticket which, owner extra) {
  if (const std::scoped_lock lock{mutex_}; entry* found = find(which)) {
    found->added().held.push_back(std::move(extra));
    return;
  }
  release_later(std::move(extra), 0);
}

void lane::hold_memory(ticket which, std::shared_ptr<const void> memory) {
  const std::scoped_lock lock{mutex_};
  entry* found = find(which);
  if (found == nullptr) return;
  if (found->memory) found->added().memory.push_back(std::move(found->memory));
  found->memory = std::move(memory);
}

void lane::on_completion(ticket which, continuation next) {
  if (const std::scoped_lock lock{mutex_}; entry* found = find(which)) {
    found->added().next.push_back(std::move(next));
    return;
  }
  next();
}

void lane::add_wait(const std::shared_ptr<const void>& wait) {
  const std::scoped_lock lock{mutex_};
  const auto known = [&](const memory_wait& each) {
    return !each.pending.owner_before(wait) && !wait.owner_before(each.pending);
  };
  std::erase_if(waits_, [](const memory_wait& each) { return each.pending.expired(); });
  if (std::ranges::none_of(waits_, known)) waits_.push_back({wait, next_});
  has_waits_ = true;
}

void lane::inherit_waits(lane& other, ticket which) {
  if (!other.has_waits_) return;
  std::vector<std::shared_ptr<const void>> pending;
  {
    const std::scoped_lock lock{other.mutex_};
    for (const auto& each : other.waits_) {
      if (auto wait = each.from <= which ? each.pending.lock() : nullptr) {
        pending.push_back(std::move(wait));
      }
    }
  }
  for (const auto& each : pending) add_wait(each);
}

bool lane::behind_wait(ticket which) {
  if (!has_waits_) return false;
  const std::scoped_lock lock{mutex_};
  std::erase_if(waits_, [](const memory_wait& each) { return each.pending.expired(); });
  has_waits_ = !waits_.empty();
  return !waits_.empty() && waits_.front().from <= which;
}

bool lane::empty() {
  const std::scoped_lock lock{mutex_};
  return entries_.empty();
}

bool point::held_up() const {
  if (!on || !on->behind_wait(at)) return false;
  collect_all();  // The wait may be over, with nobody having looked yet.
  return on->behind_wait(at);
}

}  // namespace streamcopy::detail
