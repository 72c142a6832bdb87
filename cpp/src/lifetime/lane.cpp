#include "lifetime/lane.hpp"

#include "lifetime/background.hpp"

#include <algorithm>
#include <utility>

namespace streamcopy::detail {

lane::ticket lane::record(CUstream stream, holdings& what, bool counted) {
  CUevent event = events_.take();
  const ticket earlier = next_;
  if (const CUresult code = cu().EventRecord.raw(event, stream); code != CUDA_SUCCESS) {
    events_.give(event);
    fail(code, cu().EventRecord.name);
  }
  return adopt(event, earlier, what, counted);
}

lane::ticket lane::adopt(CUevent event, ticket earlier, holdings& what, bool counted) {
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
  CUevent event = nullptr;
  {
    const std::scoped_lock lock{mutex_};
    const entry* found = find(which);
    if (found == nullptr) return true;
    event = found->event;
  }
  // If the event is reused meanwhile, the entry was retired already and any answer is harmless.
  const CUresult code = cu().EventQuery.raw(event);
  if (code == CUDA_ERROR_NOT_READY) return false;
  if (code != CUDA_SUCCESS && !ends_context(code)) fail(code, cu().EventQuery.name);
  retire(which, code);
  return true;
}

void lane::retire(ticket which, CUresult outcome) {
  std::vector<owner> owners;
  std::size_t finished = 0;
  {
    const std::scoped_lock lock{mutex_};
    entry* last = find(which);
    if (last == nullptr) return;
    if (outcome != CUDA_SUCCESS) {
      failed_from_ = std::min(failed_from_, first_);
      failure_ = outcome;
    }
    owners.reserve(which - first_ + 1);
    const auto take = [&](entry& each) {
      if (each.event == nullptr) return;
      parked_.push_back(std::exchange(each.event, nullptr));
      if (each.what.held) owners.push_back(std::move(each.what.held));
      each.what.scratch.reset();  // Here, so that whoever sees `passed` also sees it gone.
      finished += each.counted ? 1 : 0;
    };
    for (ticket each = first_; each < last->earlier; ++each) take(entries_[each - first_]);
    take(*last);
    for (; !entries_.empty() && entries_.front().event == nullptr; ++first_) entries_.pop_front();
    if (borrowers_ == 0) events_.give_all(parked_);
  }
  release_later(std::move(owners), finished);
}

void lane::collect() {
  ticket low = 0;
  ticket high = 0;
  {
    const std::scoped_lock lock{mutex_};
    low = first_;
    high = next_;
  }
  if (low == high) return;
  if (!passed(--high)) {
    if (!passed(low)) return;
    while (high - low > 1) {
      const ticket middle = low + ((high - low) / 2);
      (passed(middle) ? low : high) = middle;
    }
  }
  // Entries from other threads that the search could not vouch for.
  for (;;) {
    {
      const std::scoped_lock lock{mutex_};
      low = first_;
    }
    if (low >= high || !passed(low)) return;
  }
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

void lane::throw_if_failed(ticket which) {
  std::unique_lock lock{mutex_};
  if (which < failed_from_) return;
  const CUresult code = failure_;
  lock.unlock();
  fail(code, cu().EventQuery.name);
}

void lane::order(CUstream waiter, ticket which) {
  const auto& wait = cu().StreamWaitEvent;
  std::unique_lock lock{mutex_};
  const entry* found = find(which);
  if (found == nullptr) return;
  CUevent event = found->event;
  ++borrowers_;
  lock.unlock();
  const CUresult code = wait.raw(waiter, event, 0);
  lock.lock();
  if (--borrowers_ == 0) events_.give_all(parked_);
  lock.unlock();
  if (code != CUDA_SUCCESS) fail(code, wait.name);
}

void lane::hold(ticket which, owner extra) {
  if (const std::scoped_lock lock{mutex_}; entry* found = find(which)) {
    found->what.held = both(found->what.held, std::move(extra));
    return;
  }
  release_later(std::move(extra), 0);
}

bool lane::empty() {
  const std::scoped_lock lock{mutex_};
  return entries_.empty();
}

}  // namespace streamcopy::detail
