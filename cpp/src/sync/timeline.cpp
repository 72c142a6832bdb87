#include "sync/timeline.hpp"

#include "sync/background.hpp"

#include <algorithm>
#include <iterator>
#include <thread>

namespace streamcopy::detail {

stream_timeline::~stream_timeline() {
  if (forked_after_use()) return;
  for (const auto* slots : {&ring_, &set_aside_}) {
    for (const auto& each : *slots) {
      if (each && each->event != nullptr) context.give_event(each->event);
    }
  }
}

stream_timeline::slot* stream_timeline::find(number which) noexcept {
  return which >= retired_ && which < next_ ? ring_[which & (ring_.size() - 1)].get() : nullptr;
}

stream_timeline::slot& stream_timeline::claim(number which) {
  if (which - retired_ == ring_.size()) {
    std::vector<std::unique_ptr<slot>> larger(std::max<std::size_t>(2 * ring_.size(), 4));
    for (number each = retired_; each < which; ++each) {
      larger[each % larger.size()] = std::move(ring_[each % ring_.size()]);
    }
    ring_ = std::move(larger);
  }
  const auto is_free = [](const std::unique_ptr<slot>& each) {
    return each && each->borrowers == 0 && each->state != event_state::being_recorded;
  };
  std::unique_ptr<slot>& place = ring_[which & (ring_.size() - 1)];
  if (!place) place = std::make_unique<slot>();
  if (!is_free(place)) {
    const auto spare = std::ranges::find_if(set_aside_, is_free);
    place.swap(spare != set_aside_.end() ? *spare
                                         : set_aside_.emplace_back(std::make_unique<slot>()));
  }
  return *place;
}

std::pair<stream_timeline::number, driver_result> stream_timeline::record(stream_handle stream,
                                                                          holdings& what,
                                                                          bool counted) {
  std::unique_lock lock{mutex_};
  const number which = next();
  slot& taken = claim(which);
  taken.state.store(event_state::being_recorded, std::memory_order_relaxed);
  taken.counted = counted;
  taken.what = std::move(what);
  for (const block& each : taken.what.blocks) held_bytes_ += each.size();
  if (counted) count_pending();
  next_.store(which + 1, std::memory_order_release);
  lock.unlock();

  driver_result result;
  for (int tries = 0; tries < 3; ++tries) {
    result = taken.event != nullptr ? driver_result{} : context.take_event(taken.event);
    if (result.ok()) result = record_event(taken.event, stream);
    if (result.ok()) break;
  }
  taken.state.store(result.ok() ? event_state::recorded : event_state::not_recorded,
                    std::memory_order_release);
  wake_poller();
  if (!result.ok()) wait_without_event(stream, which);
  return {which, result};
}

void stream_timeline::wait_without_event(stream_handle stream, number which) {
  for (int failures = 0; failures < 100;) {
    const driver_result result = query_stream(stream);
    if (result.ok() || ends_context(result.code)) {
      retire(which, result);
      return;
    }
    if (result.code != driver_result::not_ready) ++failures;
    std::this_thread::sleep_for(std::chrono::microseconds{50});
  }
}

bool stream_timeline::passed(number which) {
  event_handle event = nullptr;
  {
    const std::scoped_lock lock{mutex_};
    const slot* found = find(which);
    if (found == nullptr || found->state != event_state::recorded) return retired(which);
    event = found->event;
  }
  // If the event is reused meanwhile, the slot was retired already and any answer is harmless.
  const driver_result result = query_event(event);
  if (result.code == driver_result::not_ready) return false;
  if (!result.ok() && !ends_context(result.code)) fail(result);
  retire(which, result);
  return true;
}

void stream_timeline::retire(number which, driver_result outcome) {
  std::vector<owner> slow_owners;
  std::vector<std::function<void()>> continuations;
  std::size_t finished = 0;
  {
    const std::scoped_lock lock{mutex_};
    if (which < retired_) return;
    if (!outcome.ok()) {
      failed_from_ = std::min<number>(failed_from_, retired_);
      failure_ = outcome;
    }
    // Under the lock, so that whoever sees a slot retired also sees its memory given back.
    for (number each = retired_; each <= which; ++each) {
      slot& done = *find(each);
      for (owner& held : done.what.owners) {
        if (!is_quick(held)) slow_owners.push_back(std::move(held));
      }
      done.what.owners.clear();
      for (const block& each : done.what.blocks) held_bytes_ -= each.size();
      done.what.blocks.clear();
      std::ranges::move(std::exchange(done.continuations, {}), std::back_inserter(continuations));
      finished += done.counted ? 1 : 0;
    }
    retired_ = which + 1;
  }
  for (const auto& next : continuations) next();
  release_later(slow_owners, finished);
}

void stream_timeline::collect() {
  number low = retired_;
  number high = next_ - 1;
  if (low == high + 1 || passed(high) || !passed(low)) return;
  while (high - low > 1) {
    const number middle = low + ((high - low) / 2);
    (passed(middle) ? low : high) = middle;
  }
}

void stream_timeline::keep_up(number latest) noexcept {
  constexpr number period = 32;  // A query costs nearly as much as a copy.
  constexpr number lag = 6;      // The newest ones are still in flight.
  if (latest % period != period - 1) return;
  try {
    // If the GPU is far behind, it has at least finished as many as were added since the last look.
    const number oldest = retired_;
    static_cast<void>(passed(latest - lag) ||
                      (oldest + (2 * period) < latest && passed(oldest + period + lag)));
  } catch (const std::exception&) {  // The poller tries again.
    return;
  }
}

driver_result stream_timeline::outcome(number which) {
  const std::scoped_lock lock{mutex_};
  return which < failed_from_ ? driver_result{} : failure_;
}

void stream_timeline::order(stream_handle waiter, number which) {
  std::unique_lock lock{mutex_};
  // A closed stream's last event stands for any later slot.
  slot* found = find(closed ? std::min<number>(which, next_ - 1) : which);
  while (found != nullptr && found->state != event_state::recorded) found = find(++which);
  if (found == nullptr) return;
  ++found->borrowers;
  lock.unlock();
  const driver_result result = wait_for_event(waiter, found->event);
  lock.lock();
  --found->borrowers;
  lock.unlock();
  require(result);
}

void stream_timeline::on_completion(number which, std::function<void()> next) {
  if (const std::scoped_lock lock{mutex_}; slot* found = find(which)) {
    found->continuations.push_back(std::move(next));
    return;
  }
  next();
}

void stream_timeline::add_wait(const owner& wait) {
  const std::scoped_lock lock{mutex_};
  const auto known = [&](const memory_wait& each) {
    return !each.pending.owner_before(wait) && !wait.owner_before(each.pending);
  };
  std::erase_if(waits_, [](const memory_wait& each) { return each.pending.expired(); });
  if (std::ranges::none_of(waits_, known)) waits_.push_back({wait, next_});
  has_waits_ = true;
}

void stream_timeline::inherit_waits(stream_timeline& other, number which) {
  if (!other.has_waits_) return;
  std::vector<owner> pending;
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

bool stream_timeline::behind_wait(number which) {
  if (!has_waits_) return false;
  const std::scoped_lock lock{mutex_};
  std::erase_if(waits_, [](const memory_wait& each) { return each.pending.expired(); });
  has_waits_ = !waits_.empty();
  return !waits_.empty() && waits_.front().from <= which;
}

bool fence::held_up() const {
  if (!on || !on->behind_wait(at)) return false;
  collect_all();  // The wait may be over, with nobody having looked yet.
  return on->behind_wait(at);
}

}  // namespace streamcopy::detail
