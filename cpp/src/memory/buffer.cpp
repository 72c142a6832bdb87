#include "completion/guard.hpp"
#include "memory/buffer_state.hpp"
#include "support/waiting.hpp"

#include <streamcopy/error.hpp>

#include <map>

namespace streamcopy {
namespace detail {
namespace {

/// Unlike a caller's stream, it is never destroyed and never captures.
stream_ref idle_stream(int device) {
  auto& [mutex, streams] = immortal<std::pair<std::mutex, std::map<int, stream>>>();
  const std::scoped_lock lock{mutex};
  return streams.try_emplace(device, device).first->second;
}

/// What a resource gave. Its destructor is the caller's code, so it runs on the releaser.
struct borrowed_memory : immovable {
  std::shared_ptr<memory_resource> resource;
  std::size_t nbytes{};
  int device{};
  stream_ref idle;
  void* data{};

  ~borrowed_memory() {
    if (data == nullptr) return;
    destroy_relaxed([&] {
      const context_scope current{primary_context(device)};
      resource->deallocate(data, nbytes, idle);
    });
  }
};

device_allocation borrow(const stream_scope& stream, std::size_t nbytes,
                         const std::shared_ptr<memory_resource>& resource) {
  if (nbytes == 0) return {};
  auto borrowed = std::make_shared<borrowed_memory>();
  borrowed->resource = resource;
  borrowed->nbytes = nbytes;
  borrowed->device = stream.device();
  borrowed->idle = idle_stream(borrowed->device);
  const stream_scope on{stream.capturing() ? borrowed->idle : stream.ref(), borrowed->device};
  borrowed->data = resource->allocate(nbytes, on.ref());
  auto* data = static_cast<std::byte*>(borrowed->data);
  const std::shared_ptr<std::byte> block{data,
                                         [held = owner{std::move(borrowed)}](std::byte*) mutable {
                                           if (!forked_after_use())
                                             release_later(std::move(held), 0);
                                         }};
  const transfer ready = guard{on, block}.commit(false);
  if (stream.capturing()) ready.wait();  // A graph cannot wait for an event from outside.
  return {block, {}, transfer_access::point_of(ready)};
}

}  // namespace

buffer_state::~buffer_state() {
  if (!memory_.block || !driver_usable()) return;
  const auto outlast = [&](const point& end) {
    if (memory_.leased) {
      memory_.leased->extend(end);
    } else if (end.on) {
      end.on->hold_memory(end.at, memory_.block);
    }
  };
  past.for_each_end(outlast);
  if (!past.involved()) return;
  for (auto& each : past.remove_takers()) {
    outlast(mark_or_defer(std::move(each.who), hold(), nbytes_));
  }
}

buffer buffer_state::allocate(const stream_scope& stream, std::size_t nbytes,
                              const std::shared_ptr<memory_resource>& resource, patience wait) {
  auto home_lane = stream.capturing() ? lane_of_own_stream(stream.ref()) : lane_of(stream);
  auto [block, leased, ready] =
      resource ? borrow(stream, nbytes, resource) : allocate_on(stream, nbytes, wait);
  buffer made;
  made.data_ = block.get();
  made.nbytes_ = nbytes;
  made.state_ = std::make_shared<buffer_state>(
      storage{std::move(block), std::move(leased), stream.device(), resource != nullptr}, nbytes,
      history::origin{stream.ref(), std::move(home_lane), std::move(ready)});
  return made;
}

buffer buffer_state::try_allocate(const stream_scope& stream, std::size_t nbytes) {
  try {
    return allocate(stream, nbytes, nullptr, patience::none);
  } catch (const out_of_memory&) {
    return {};
  }
}

buffer buffer_state::part_of(buffer& whole, std::size_t offset, std::size_t nbytes) {
  buffer made;
  made.data_ = nbytes > 0 ? whole.data_ + offset : nullptr;
  made.nbytes_ = nbytes;
  made.state_ = std::make_shared<buffer_state>(whole.state_, nbytes);
  return made;
}

}  // namespace detail

using namespace detail;

buffer::buffer(std::size_t nbytes, stream_ref stream, const allocation_options& options)
    : buffer{
          buffer_state::allocate(stream_scope{stream, options.device}, nbytes, options.resource)} {}

int buffer::device() const noexcept { return state_ ? state_->memory().device : 0; }

view buffer::whole(bool read_only) const noexcept {
  view all{data_, nbytes_};
  all.on_device = true;
  if (state_ && !state_->memory().from_resource) all.allocated_on = device();
  all.within = id();
  all.read_only = read_only;
  return all;
}

bool buffer::slow_to_drop() const noexcept {
  return state_ && (state_->ends_lease() || state_->past.involved());
}

void buffer::hand_over(const consumer& to) const {
  if (!state_) return;
  taker seen{to.stream, device(), {}, to.keeper};
  // While a blocking stream captures, the legacy stream cannot be what the consumer uses.
  if (!(to.guessed && to.stream.is_legacy() && is_capturing(to.stream, device()))) {
    const stream_scope scope{to.stream, device()};
    follower waiter{scope};
    seen.known = waiter.own_lane();
    seen.device = scope.device();
    if (!seen.known) {
      give_to_graph(scope, state_->hold());
    } else if (seen.known->standing.owes) {
      guard{scope, {}}.commit();
    }
    state_->past.order(waiter, access::write, to.guessed ? follow::free_calls : follow::hand_over);
  }
  if (auto who = make_taker(std::move(seen))) state_->past.add({*std::move(who), to.guessed});
}

void buffer::expose(std::shared_ptr<const stream_keeper> keeper, exposure use) const {
  if (!state_ || forked_after_use()) return;
  const auto& start = state_->past.start();
  if (auto who = make_taker({.stream = start.home,
                             .device = device(),
                             .known = start.home_lane,
                             .keeper = std::move(keeper),
                             .optional = use == exposure::unlikely})) {
    state_->past.add({*std::move(who)});
  }
}

void buffer::take_back() const {
  if (!state_ || !driver_usable()) return;
  for (auto& each : state_->past.remove_takers()) {
    const point end = mark_or_defer(std::move(each.who), state_->hold(), nbytes_);
    if (end.on) state_->past.add(end, 0, access::write);
  }
}

bool settle_dropped_buffers() { return settle_debts(); }

bool has_unsettled_buffers() noexcept { return has_debts_to_settle(); }

void declare_background_thread() noexcept { set_background_thread(); }

}  // namespace streamcopy
