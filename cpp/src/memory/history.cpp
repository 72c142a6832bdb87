#include "memory/history.hpp"

#include <algorithm>
#include <ranges>

namespace streamcopy::detail {
namespace {

constexpr bool must_follow(access later, access earlier) noexcept {
  if (later == access::hold) return false;
  return earlier == access::write || (earlier == access::read && later == access::write);
}

}  // namespace

void history::order(follower& waiter, access how, follow depth) {
  if (depth == follow::nothing) return;
  waiter.follow(origin_.allocated);
  if (depth == follow::allocation || how == access::hold) return;
  if (waiter.is_apart_from(origin_.filled) &&
      (depth != follow::free_calls || !origin_.filled.held_up())) {
    waiter.follow(origin_.filled);
  }

  if (!involved_ && waiter.own_lane() && (!used_ || only_user_ == waiter.own_lane().get())) return;

  struct candidate {
    point end;
    bool even_if_held_up;
  };
  std::vector<candidate> earlier;
  std::vector<std::shared_ptr<const captured_point>> captured;
  {
    const std::scoped_lock lock{mutex_};
    bool last_write = true;
    for (const use& each : std::views::reverse(uses_)) {
      const bool writes = each.how == access::write;
      if (must_follow(how, each.how) && waiter.is_apart_from(each.end)) {
        const bool binding = is_home(each.end.on) || (writes && last_write);
        earlier.push_back({each.end, binding && depth >= follow::hand_over});
      }
      last_write = last_write && !writes;
    }
    for (const captured_use& each : captured_) {
      if (!waiter.own_lane() && must_follow(how, each.how)) captured.push_back(each.end);
    }
  }
  for (const auto& [end, even_if_held_up] : earlier) {
    if (even_if_held_up || !end.held_up()) waiter.follow(end);
  }
  for (const auto& each : captured) waiter.follow(*each);
  if (depth >= follow::hand_over && involved_) order_after_takers(waiter, depth);
}

void history::order_after_takers(follower& waiter, follow depth) {
  std::vector<taking> others;
  {
    const std::scoped_lock lock{mutex_};
    for (const taking& each : takers_) {
      const bool itself = each.who.known && each.who.known == waiter.own_lane();
      if (!itself && (!each.guessed || depth == follow::everything)) others.push_back(each);
    }
  }
  for (const auto& [who, guessed] : others) {
    const bool binding = !guessed && (who.stream == origin_.home || who.stream.is_legacy());
    if (binding || !who.known || !point{who.known, who.known->next()}.held_up()) {
      follow_taker(waiter, who);
    }
  }
}

void history::add(const point& end, lane::ticket began, access how) {
  const bool held_up = end.on->behind_wait(end.at);
  // An earlier use can go if waiting for this one amounts to waiting for it too.
  const auto replaced = [&](const use& earlier) {
    return !earlier.end.pending() ||
           (earlier.end.on == end.on && earlier.end.at < began && how >= earlier.how &&
            held_up == end.on->behind_wait(earlier.end.at));
  };
  const std::scoped_lock lock{mutex_};
  std::erase_if(uses_, replaced);
  uses_.push_back({end, how});
  const auto elsewhere = [&](const use& each) { return each.end.on != end.on; };
  only_user_.store(std::ranges::any_of(uses_, elsewhere) ? nullptr : end.on.get(),
                   std::memory_order_release);
  used_.store(true, std::memory_order_release);
}

void history::add(std::shared_ptr<const captured_point> end, access how) {
  if (how < access::read) return;
  std::vector<captured_use> before;  // Its events are destroyed outside the lock.
  const std::scoped_lock lock{mutex_};
  before = captured_;
  std::erase_if(captured_, [&](const captured_use& earlier) {
    return earlier.end->capture() != end->capture() ||
           (earlier.end->stream() == end->stream() && how >= earlier.how);
  });
  captured_.push_back({std::move(end), how});
  involved_ = true;
}

void history::add(taking next) {
  const std::scoped_lock lock{mutex_};
  involved_ = true;
  const auto same = std::ranges::find_if(
      takers_, [&](const taking& each) { return each.who.same_stream(next.who); });
  if (same == takers_.end()) {
    takers_.push_back(std::move(next));
    return;
  }
  taker& who = same->who;
  if (!who.known) who.known = std::move(next.who.known);
  if (!who.keeper) who.keeper = std::move(next.who.keeper);
  who.thread = std::move(next.who.thread);
  who.optional = who.optional && next.who.optional;
  same->guessed = same->guessed && next.guessed;
}

}  // namespace streamcopy::detail
