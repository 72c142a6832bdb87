#include "completion/takers.hpp"

#include "completion/guard.hpp"
#include "driver/allocations.hpp"
#include "support/waiting.hpp"

#include <streamcopy/error.hpp>

#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <unordered_map>

namespace streamcopy::detail {
namespace {

using stream_state = stream_keeper::state;

struct debt {
  taker who;
  bool retry{};  ///< `who.thread` can mark the stream, or any thread once that one has ended.
  std::vector<owner> memory{};
  std::size_t nbytes{};
};

bool same_thread(const thread_token& one, const thread_token& other) noexcept {
  return !one.owner_before(other) && !other.owner_before(one);
}

void hold_until(const point& end, std::vector<owner>& memory) {
  if (!end.on) return;
  for (auto& each : memory) end.on->hold_memory(end.at, std::move(each));
}

class ledger {
 public:
  void add(debt owed) {
    std::unique_lock lock{mutex_};
    lane* debtor = owed.who.known.get();
    if (debtor != nullptr && debtor->standing.closed) {  // Since the caller looked.
      lock.unlock();
      if (const auto last = debtor->standing.last) hold_until({owed.who.known, *last}, owed.memory);
      return;
    }
    if (debtor != nullptr) debtor->standing.owes = true;
    const auto same = std::ranges::find_if(debts_, [&](const debt& each) {
      return each.who.known == owed.who.known && each.who.keeper == owed.who.keeper &&
             each.who.same_stream(owed.who) && each.retry == owed.retry &&
             same_thread(each.who.thread, owed.who.thread);
    });
    if (same == debts_.end()) {
      debts_.push_back(std::move(owed));
    } else {
      std::ranges::move(owed.memory, std::back_inserter(same->memory));
      same->nbytes += owed.nbytes;
    }
    recount();
  }

  /// `then` runs under the lock.
  template <class Which, class Then = void (*)()>
  std::vector<debt> take(Which which, Then then = [] {}) {
    std::vector<debt> taken;
    const std::scoped_lock lock{mutex_};
    const auto [first, last] = std::ranges::partition(debts_, std::not_fn(which));
    std::move(first, last, std::back_inserter(taken));
    debts_.erase(first, last);
    recount();
    then();
    return taken;
  }

  std::atomic<bool> any_to_retry{};
  std::atomic<std::size_t> stranded_bytes{};

 private:
  void recount() {
    constexpr std::size_t least_bytes = 256 * kib;  // Which also bounds the length of the list.
    std::size_t total = 0;
    std::size_t newest = 0;
    for (const debt& each : debts_) {
      if (each.retry) continue;
      total += std::max(each.nbytes, least_bytes);
      // A loop's consumer always owes for its last step, and pays at the next.
      if (!each.who.keeper) newest = each.nbytes;
    }
    stranded_bytes = total - newest;
    any_to_retry = std::ranges::any_of(debts_, &debt::retry);
  }

  std::mutex mutex_;
  std::vector<debt> debts_;
};

ledger& debts() { return immortal<ledger>(); }

/// Nothing if the stream captures or the driver fails.
std::optional<point> record_mark(stream_ref stream, int device) noexcept {
  try {
    const stream_scope scope{stream, device};
    if (scope.capturing()) return {};
    return transfer_access::point_of(guard{scope, {}}.commit());
  } catch (const cuda_error& error) {
    return ends_context(error.code()) ? std::optional{point{}} : std::nullopt;
  } catch (const std::exception&) {
    return {};
  }
}

/// For a stream that is about to go. If it cannot be marked, its debts are stranded.
void close(const std::shared_ptr<lane>& ending, stream_ref stream, int device) noexcept {
  if (!driver_usable()) return;
  const auto last = ending->standing.taken ? record_mark(stream, device) : point{};
  if (!last || (last->on && last->on != ending)) return;
  auto owed = debts().take([&](const debt& each) { return each.who.known == ending; },
                           [&] {
                             if (last->on) ending->standing.last = last->at;
                             ending->standing.closed = true;
                           });
  for (debt& each : owed) hold_until(*last, each.memory);
}

thread_local bool thread_ended = false;

struct thread_record : immovable {
  std::shared_ptr<const void> alive{std::make_shared<char>()};
  std::vector<std::pair<std::shared_ptr<lane>, int>> per_thread_lanes;

  ~thread_record() {
    thread_ended = true;
    if (thread_number() == getpid()) return;  // The process is exiting.
    for (const auto& [each, device] : per_thread_lanes) {
      close(each, stream_ref::from_integer(per_thread_handle), device);
    }
  }
};

thread_record* this_thread() {
  if (thread_ended) return nullptr;
  thread_local thread_record record;
  return &record;
}

thread_token this_program_thread() {
  const thread_record* record = on_background_thread() ? nullptr : this_thread();
  return record != nullptr ? record->alive : thread_token{};
}

/// Whether the calling thread may use a taker's handle, for as long as this lives.
struct opened {
  stream_state state{stream_state::open};
  std::shared_ptr<owned_stream> owned;

  explicit opened(const taker& who) {
    if (who.stream.is_legacy()) return;
    if (who.stream.is_default()) {
      const thread_token me = this_program_thread();
      if (me.expired() || !same_thread(who.known->standing.thread, me)) {
        state = stream_state::unknown_on_this_thread;
      }
    } else if (who.known && who.known->standing.owned) {
      owned = who.known->standing.owned->lock();
      if (!owned) state = stream_state::closed;
    } else {
      state = who.keeper ? who.keeper->ask() : stream_state::closed;
    }
  }
};

/// The mark, or nothing if `owed` is still owed.
std::optional<point> try_to_mark(debt& owed) noexcept {
  taker& who = owed.who;
  if (who.known && who.known->standing.closed) {
    const auto last = who.known->standing.last;
    return last ? point{who.known, *last} : point{};
  }
  owed.retry = true;
  const bool per_thread = who.stream.integer() == per_thread_handle;
  if (per_thread) who.thread = who.known->standing.thread;
  const bool nameless = !who.stream.is_default() && !who.keeper && !who.known->standing.owned;
  if (on_background_thread() && !nameless) return {};

  const opened handle{who};
  if (handle.state == stream_state::open) {
    auto mark = record_mark(who.stream, who.device);
    if (!mark) who.thread = this_program_thread();
    if (!mark || !mark->on || !who.known || mark->on == who.known) return mark;
    owed.retry = false;  // The handle means another stream now.
    return {};
  }
  const bool closed = handle.state == stream_state::closed;
  if (who.optional && (closed || per_thread)) return point{};
  owed.retry = !closed;
  return {};
}

struct own_streams {
  std::mutex mutex;
  std::unordered_map<stream_handle, std::shared_ptr<lane>> lanes;
};

}  // namespace

std::optional<taker> make_taker(taker seen) {
  if (!seen.known && !seen.stream.is_default()) seen.known = lane_of_own_stream(seen.stream);
  if (!seen.known && !seen.keeper && !seen.stream.is_legacy()) return {};
  if (!seen.known && seen.stream.integer() == per_thread_handle) return {};
  if (seen.known) seen.known->standing.taken = true;
  seen.thread = this_program_thread();
  return seen;
}

void follow_taker(follower& waiter, const taker& who) {
  if (who.known && who.known == waiter.own_lane()) return;
  if (who.known && who.known->standing.closed) {
    if (const auto last = who.known->standing.last) waiter.follow(point{who.known, *last});
  } else if (const opened handle{who}; handle.state == stream_state::open) {
    waiter.follow(who.stream, who.device);
  }
}

point mark_or_defer(taker who, const owner& memory, std::size_t nbytes) noexcept {
  debt owed{std::move(who), false, {}, nbytes};
  if (auto mark = try_to_mark(owed)) return *std::move(mark);
  owed.memory.push_back(memory);
  debts().add(std::move(owed));
  return {};
}

owner collect_debts(lane& debtor) {
  return std::make_shared<std::vector<debt>>(
      debts().take([&](const debt& each) { return each.who.known.get() == &debtor; },
                   [&] { debtor.standing.owes = false; }));
}

bool has_debts_to_settle() noexcept {
  return debts().any_to_retry.load(std::memory_order_relaxed) && driver_usable();
}

bool settle_debts() {
  if (!has_debts_to_settle() || on_background_thread()) return false;
  const thread_token me = this_program_thread();
  bool again = false;
  for (debt& each : debts().take([&](const debt& owed) {
         return owed.retry && (owed.who.thread.expired() || same_thread(owed.who.thread, me));
       })) {
    if (const auto mark = try_to_mark(each)) {
      hold_until(*mark, each.memory);
    } else {
      again = again || each.retry;
      debts().add(std::move(each));
    }
  }
  return again;
}

std::size_t stranded_bytes() noexcept { return debts().stranded_bytes; }

void outwait_debts() {
  auto all = debts().take([](const debt&) { return true; });
  try {
    std::set<int> devices;
    for (const debt& each : all) devices.insert(each.who.device);
    for (const int device : devices) drain_device(device);
  } catch (const std::exception&) {
    for (debt& each : all) debts().add(std::move(each));
    throw;
  }
}

void adopt_per_thread_lane(const std::shared_ptr<lane>& fresh, int device) {
  thread_record* record = this_thread();
  if (record == nullptr) return;
  fresh->standing.thread = record->alive;
  record->per_thread_lanes.emplace_back(fresh, device);
}

std::shared_ptr<owned_stream> owned_stream::make(int device, int priority) {
  auto made = std::make_shared<owned_stream>();
  const device_scope primary{device};
  made->device_ = device;
  made->handle_ = create_stream(priority);
  made->priority_ = priority_of(made->handle_);
  made->lane_ = lane_of(stream_scope{made->handle_});
  made->lane_->standing.owned = made;
  auto& all = immortal<own_streams>();
  const std::scoped_lock lock{all.mutex};
  all.lanes[made->handle_] = made->lane_;
  return made;
}

owned_stream::~owned_stream() {
  if (handle_ == nullptr || !driver_usable()) return;
  if (lane_) close(lane_, handle_, device_);
  {
    auto& all = immortal<own_streams>();
    const std::scoped_lock lock{all.mutex};
    all.lanes.erase(handle_);
  }
  destroy_relaxed([&] { destroy_stream(handle_); });
}

std::shared_ptr<lane> lane_of_own_stream(stream_ref handle) {
  auto& all = immortal<own_streams>();
  const std::scoped_lock lock{all.mutex};
  const auto found = all.lanes.find(handle.get());
  return found != all.lanes.end() ? found->second : nullptr;
}

}  // namespace streamcopy::detail
