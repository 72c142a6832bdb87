#include "sync/buffer_state.hpp"

#include "sync/stream_call.hpp"

#include <algorithm>
#include <ranges>

namespace streamcopy::detail {
namespace {

constexpr bool must_wait(access later, access earlier) noexcept {
  return earlier >= access::unknown || (earlier == access::read && later == access::write);
}

}  // namespace

allocation::~allocation() {
  if (!driver_usable()) return;
  add(ready);
  free_after(std::move(*this));
}

buffer_state::~buffer_state() {
  if (!memory->memory || !driver_usable()) return;
  if (shared_) take_back();
  list_first_users_calls();
  const std::scoped_lock lock{memory->mutex};
  memory->add(filled_);
  for (const use& each : uses_) memory->add(each.end);
}

buffer buffer_state::make(std::shared_ptr<allocation> block, std::size_t nbytes,
                          const stream_call& call) {
  buffer made;
  made.data_ = block->memory.data();
  made.nbytes_ = nbytes;
  made.state_ = std::make_shared<buffer_state>(
      std::move(block), nbytes, call.ref(),
      call.capturing() ? timeline_of_own_stream(call.ref()) : call.timeline());
  return made;
}

buffer buffer_state::part_of(buffer& whole, std::size_t offset, std::size_t nbytes) {
  const buffer_state& all = *whole.state_;
  buffer made;
  made.data_ = nbytes > 0 ? whole.data_ + offset : nullptr;
  made.nbytes_ = nbytes;
  made.state_ = std::make_shared<buffer_state>(all.memory, nbytes, all.home, all.home_timeline);
  made.state_->filled_ = all.filled_;
  for (const auto& [end, how] : all.captured_) made.state_->add(end, how);
  return made;
}

void buffer_state::order(stream_call& waiter, access how, wait_depth depth) {
  if (depth == wait_depth::nothing) return;
  waiter.wait_for(how == access::table ? filled_ : memory->ready);
  if (depth == wait_depth::allocation || how < access::watch || how == access::fill) return;
  if (waiter.is_apart_from(filled_) && (depth != wait_depth::free_calls || !filled_.held_up())) {
    waiter.wait_for(filled_);
  }
  if (shared_ && depth >= wait_depth::hand_over) order_after_consumers(waiter, depth);
  const stream_timeline* first = first_user_address_;
  if (has_uses_ || waiter.capturing() || (first != nullptr && first != waiter.timeline().get())) {
    order_after_calls(waiter, how, depth);
  }
}

void buffer_state::order_after_calls(stream_call& waiter, access how, wait_depth depth) {
  inline_vector<std::pair<fence, bool>, 4> earlier;  // With whether to wait even if it is held up.
  std::vector<std::shared_ptr<const captured_event>> captured;
  {
    const std::scoped_lock lock{mutex_};
    list_first_users_calls();
    const bool thorough = depth >= wait_depth::hand_over;
    bool last_write = true;
    for (const auto& [end, kind] : std::views::reverse(uses_)) {
      const bool writes = kind == access::write;
      if (must_wait(how, kind) && waiter.is_apart_from(end) &&
          (thorough || kind != access::unknown)) {
        earlier.emplace_back(end, thorough && (end.on == home_timeline || (writes && last_write)));
      }
      last_write = last_write && !writes;
    }
    for (const captured_use& each : captured_) {
      if (waiter.capturing() && must_wait(how, each.how)) captured.push_back(each.end);
    }
    uses_.erase_if([](const use& each) { return !each.end.pending(); });
    has_uses_ = !uses_.empty();
  }
  for (const auto& [end, even_if_held_up] : earlier) {
    if (even_if_held_up || !end.held_up()) waiter.wait_for(end);
  }
  for (const auto& each : captured) waiter.wait_for(*each);
}

void buffer_state::order_after_consumers(stream_call& waiter, wait_depth depth) {
  inline_vector<tracked_consumer, 2> others;
  {
    const std::scoped_lock lock{mutex_};
    for (const tracked_consumer& each : consumers_) {
      const bool itself = each.timeline && each.timeline == waiter.timeline();
      if (!itself && (!each.guessed || depth == wait_depth::everything)) others.push_back(each);
    }
  }
  for (tracked_consumer& each : others) {
    if (each.finished() && !waiter.capturing()) {
      forget_if_recorded(std::move(each));
    } else if ((!each.guessed && (each.stream == home || each.stream.is_legacy())) ||
               !each.timeline || !each.timeline->behind_wait(each.timeline->next()) ||
               !fence{each.timeline, each.timeline->next()}.held_up()) {
      each.order(waiter);
    }
  }
}

void buffer_state::add(const fence& end, access how) {
  if (how == access::fill) {
    filled_ = end;
    return;
  }
  if (first_user_address_ == end.on.get() && !has_uses_ && !end.on->behind_wait(end.at)) {
    note_first_users_call(end.at, how);
    return;
  }
  const std::scoped_lock lock{mutex_};
  if (!first_user_ && how != access::unknown) first_user_address_ = (first_user_ = end.on).get();
  list_first_users_calls();
  list(end, how);
  const auto elsewhere = [&](const use& each) { return each.end.on != first_user_; };
  if (std::ranges::any_of(uses_, elsewhere) || end.on->behind_wait(end.at)) return;
  for (const use& each : uses_) note_first_users_call(each.end.at, each.how);
  uses_.clear();
  has_uses_ = false;
}

void buffer_state::note_first_users_call(stream_timeline::number slot, access how) noexcept {
  auto& last = first_users_calls_[static_cast<std::size_t>(how)];
  auto seen = last.load();
  while (seen <= slot && !last.compare_exchange_weak(seen, slot + 1)) continue;
}

void buffer_state::list_first_users_calls() {
  for (std::size_t how = 0; first_user_ && how < first_users_calls_.size(); ++how) {
    if (first_users_calls_[how] == 0) continue;
    has_uses_ = true;
    list({first_user_, first_users_calls_[how].exchange(0) - 1}, static_cast<access>(how));
  }
}

void buffer_state::list(const fence& end, access how) {
  const bool held_up = end.on->behind_wait(end.at);
  // An earlier use can go if waiting for this one amounts to waiting for it too.
  uses_.erase_if([&](const use& earlier) {
    return !earlier.end.pending() ||
           (earlier.end.on == end.on && earlier.end.at <= end.at && how >= earlier.how &&
            held_up == end.on->behind_wait(earlier.end.at));
  });
  uses_.push_back({end, how});
  has_uses_ = true;
}

void buffer_state::add(std::shared_ptr<const captured_event> end, access how) {
  if (how < access::read) return;
  std::vector<captured_use> before;  // Its events are destroyed outside the lock.
  const std::scoped_lock lock{mutex_};
  before = captured_;
  std::erase_if(captured_, [&](const captured_use& earlier) {
    return earlier.end->capture != end->capture ||
           (earlier.end->stream == end->stream && std::min(earlier.how, access::write) <= how);
  });
  captured_.push_back({std::move(end), how});
  shared_ = true;
}

void buffer_state::add(consumer_stream next, bool lent) {
  const std::scoped_lock lock{mutex_};
  shared_ = true;
  auto same =
      std::ranges::find_if(consumers_, [&](const auto& each) { return each.same_stream(next); });
  if (same == consumers_.end()) same = consumers_.insert(same, {next});
  if (!same->timeline) same->timeline = std::move(next.timeline);
  if (!same->owner) same->owner = std::move(next.owner);
  same->thread = std::move(next.thread);
  same->optional = same->optional && next.optional;
  same->guessed = same->guessed && next.guessed;
  same->loans_begun += lent ? 1 : 0;
  same->for_good = same->for_good || !lent;
}

void buffer_state::end_loan(const consumer_stream& which) noexcept {
  std::unique_lock lock{mutex_};
  const auto same = std::ranges::find_if(consumers_, [&](const auto& each) {
    return each.same_stream(which) && each.loans_ended < each.loans_begun;
  });
  if (same == consumers_.end()) return;
  ++same->loans_ended;
  if (!same->finished()) return;
  tracked_consumer finished = *same;
  lock.unlock();
  forget_if_recorded(std::move(finished));
}

/// If this thread cannot record the event, the next call tries again.
void buffer_state::forget_if_recorded(tracked_consumer finished) noexcept {
  const auto end = finished.record().end;
  if (!end) return;
  if (end->on) add(*end, access::unknown);
  const std::scoped_lock lock{mutex_};
  std::erase_if(consumers_, [&](const tracked_consumer& each) {
    return each.same_stream(finished) && each.finished() &&
           each.loans_begun == finished.loans_begun;
  });
  shared_ = !consumers_.empty() || !captured_.empty();
}

void buffer_state::take_back() noexcept {
  std::unique_lock lock{mutex_};
  std::vector<tracked_consumer> all = std::exchange(consumers_, {});
  lock.unlock();
  for (tracked_consumer& each : all) {
    const auto [end, retry] = each.record();
    if (!end) keep_until_next_event(std::move(each), retry, memory, nbytes_);
    if (end && end->on) add(*end, access::unknown);
  }
}

}  // namespace streamcopy::detail
