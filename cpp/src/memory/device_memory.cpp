#include "memory/device_memory.hpp"

#include "completion/guard.hpp"
#include "completion/takers.hpp"
#include "driver/devices.hpp"
#include "driver/wait_gate.hpp"
#include "memory/dropped_blocks.hpp"
#include "memory/slab_pool.hpp"
#include "support/config.hpp"

#include <streamcopy/error.hpp>
#include <streamcopy/memory.hpp>

#include <set>
#include <thread>

namespace streamcopy {
namespace detail {
namespace {

// Small arrays come from slabs: that takes no driver call, and memory operations, which refuse
// pool memory, can use them as flags.
constexpr std::size_t largest_from_slabs = 64 * kib;

constexpr std::size_t most_stranded_bytes = 256 * mib;

struct device_source {
  static constexpr bool tidied = true;

  int device;

  [[nodiscard]] raw_memory obtain(std::size_t nbytes) const { return map_device(nbytes, device); }
  void release(const raw_memory& slab) const { free_device(slab, device); }
};

class device_cache final : public cache {
 public:
  explicit device_cache(int device) : device_{device}, small_{2 * mib, {device}} {}

  std::shared_ptr<std::byte> cached_from_slabs(std::size_t nbytes) { return small_.take(nbytes); }

  std::shared_ptr<std::byte> from_slabs(std::size_t nbytes) {
    if (auto block = small_.take(nbytes)) return block;
    const std::scoped_lock lock{growth_};
    start();
    auto block = small_.grow(nbytes);
    if (block) {
      for (const int peer : peers_) share_slabs(peer, true, block.get());
    }
    return block;
  }

  std::shared_ptr<std::byte> from_pool(std::size_t nbytes, const stream_scope& stream) {
    driver_pool& large = pool();
    std::byte* data = large.allocate(nbytes, stream);
    if (data == nullptr) return {};
    pool_peak_.note(pool_in_use_ += nbytes);
    return {data, [this, &large, nbytes](std::byte* unused) {
              destroy_relaxed([&] { large.free(unused); });
              pool_in_use_ -= nbytes;
              tidy_soon();
            }};
  }

  void set_access(int peer, bool allowed) {
    if (traits_of(device_).has_pools) pool().set_access(peer, allowed);
    const std::scoped_lock lock{growth_};
    if (allowed == peers_.contains(peer)) return;
    share_slabs(peer, allowed);
    if (!peers_.insert(peer).second) peers_.erase(peer);
  }

  void empty(freeing how) override {
    {
      const std::scoped_lock lock{growth_};
      small_.shrink_to(0, how);
    }
    shrink_pool(0);
  }

  bool tidy() override {
    const std::size_t limit = configured(setting::device_cache);
    std::unique_lock lock{growth_};
    const bool more = small_.tidy(limit / 4);
    lock.unlock();
    const std::size_t most_idle_bytes = limit - std::min(small_.idle_bytes(), limit / 4);
    const std::size_t needed = pool_peak_.turn(pool_in_use_);
    shrink_pool(needed + most_idle_bytes);
    return more || (needed > pool_in_use_ && pool_bytes() > pool_in_use_ + most_idle_bytes);
  }

  [[nodiscard]] std::size_t in_use_bytes() { return small_.slabs().taken_bytes() + pool_in_use_; }
  [[nodiscard]] std::size_t reserved_bytes() {
    return small_.slabs().capacity_bytes() + pool_bytes();
  }

 private:
  void start() {
    if (!std::exchange(enlisted_, true)) enlist();
  }

  driver_pool& pool() {
    if (driver_pool* made = large_) return *made;
    const std::scoped_lock lock{growth_};
    start();
    if (large_ == nullptr) large_ = new driver_pool{device_};
    return *large_;
  }

  std::size_t pool_bytes() {
    driver_pool* large = large_;
    return large != nullptr ? large->reserved_bytes() : 0;
  }

  /// Every slab, or only the one at `base`.
  void share_slabs(int peer, bool allowed, const std::byte* base = nullptr) {
    for (const raw_memory& each : small_.slabs().slabs()) {
      if (base == nullptr || each.base == base) detail::set_access(each, peer, allowed);
    }
  }

  /// In steps, since other threads' work pauses during each.
  void shrink_pool(std::size_t most_bytes) {
    constexpr std::size_t step_bytes = 512 * mib;
    constexpr std::size_t rounding_bytes = 32 * mib;  // The driver keeps whole units of this.
    const std::size_t goal = most_bytes / rounding_bytes * rounding_bytes;
    for (std::size_t now = pool_bytes(); now > most_bytes && driver_usable();) {
      large_.load()->trim_to(std::max(goal, now - std::min(now, step_bytes)));
      const std::size_t before = std::exchange(now, pool_bytes());
      if (now >= before) return;
      std::this_thread::sleep_for(std::chrono::microseconds{50});
    }
  }

  int device_;
  slab_pool<device_source> small_;
  std::atomic<driver_pool*> large_{};
  std::atomic<std::size_t> pool_in_use_{0};
  recent_peak pool_peak_;
  std::mutex growth_;  // Keeps the set of slabs in step with `peers_`.
  std::set<int> peers_;
  bool enlisted_{};
};

struct all_devices : std::vector<std::unique_ptr<device_cache>> {
  all_devices() {
    for (int device = 0; device < driver().device_count; ++device) {
      push_back(std::make_unique<device_cache>(device));
    }
  }
};

device_cache& cache_of(int device) { return *immortal<all_devices>().at(device); }

template <class Allocate>
std::shared_ptr<std::byte> insist(std::size_t nbytes, int device, patience wait,
                                  Allocate allocate) {
  std::shared_ptr<std::byte> block;
  if (wait == patience::none) {
    block = allocate();
    return block ? block : throw out_of_memory{"there is no device memory free at once"};
  }
  allocate_or_reclaim(
      nbytes, "device", [&] { return (block = allocate()) != nullptr; },
      [&] {
        return nbytes <= describe_device(device).free_bytes + cache_of(device).reserved_bytes();
      });
  return block;
}

device_allocation from_pool(std::size_t nbytes, const stream_scope& stream, patience wait) {
  const int device = stream.device();
  guard allocation{stream, {}};  // The memory may not be freed before the stream has allocated it.
  dropped_block found = reuse_dropped_block(allocation.own_lane().get(), nbytes);
  if (!found.block) {
    found = {
        insist(nbytes, device, wait, [&] { return cache_of(device).from_pool(nbytes, stream); }),
        nbytes};
  }
  device_allocation made{found.block,
                         std::make_shared<lease>(found.block, found.nbytes, allocation.own_lane())};
  for (const point& each : found.ends) made.leased->extend(each);
  for (const point& each : found.ends) allocation.follow(each);
  try {
    made.ready = transfer_access::point_of(allocation.commit(false));
  } catch (const std::exception&) {
    if (allocation.lost_track()) leak(made.leased);
    throw;
  }
  made.leased->extend(made.ready);
  return made;
}

template <class Count>
std::size_t sum_over_devices(Count count) {
  std::size_t total = 0;
  if (!driver_usable()) return total;
  for (const auto& each : immortal<all_devices>()) total += count(*each);
  return total;
}

}  // namespace

lease::lease(std::shared_ptr<std::byte> block, std::size_t nbytes, std::shared_ptr<lane> origin)
    : block_{std::move(block)}, nbytes_{nbytes}, origin_{std::move(origin)} {}

lease::~lease() {
  if (driver_usable()) drop_block(origin_, {std::move(block_), nbytes_, std::move(ends_)});
}

void lease::extend(const point& end) {
  const std::scoped_lock lock{mutex_};
  if (!end.pending() || (!ends_.empty() && ends_.back() == end)) return;
  if (ends_.size() == ends_.capacity()) std::erase_if(ends_, std::not_fn(&point::pending));
  ends_.push_back(end);
}

device_allocation allocate_on(const stream_scope& stream, std::size_t nbytes, patience wait) {
  if (nbytes == 0) return {};
  settle_debts();
  if (stranded_bytes() > most_stranded_bytes) {
    if (const blocking_permit permit; permit) outwait_debts();
  }
  const int device = stream.device();
  // A captured pool allocation would become part of the graph, and fail its second launch.
  if (nbytes > largest_from_slabs && !stream.capturing() && traits_of(device).has_pools) {
    return from_pool(nbytes, stream, wait);
  }
  device_cache& memory = cache_of(device);
  if (auto block = nbytes <= largest_from_slabs ? memory.cached_from_slabs(nbytes) : nullptr) {
    return {std::move(block)};
  }
  return {insist(nbytes, device, wait, [&] { return memory.from_slabs(nbytes); })};
}

std::size_t device_bytes_in_use() {
  return sum_over_devices([](device_cache& each) { return each.in_use_bytes(); });
}

void set_memory_access(int device, int peer, bool allowed) {
  cache_of(peer).set_access(device, allowed);
}

}  // namespace detail

using namespace detail;

device_block allocate_device(std::size_t nbytes, stream_ref stream,
                             std::optional<int> device_hint) {
  const stream_scope scope{stream, device_hint};
  device_allocation made = allocate_on(scope, nbytes);
  std::byte* data = made.block.get();
  return {made.leased ? std::shared_ptr<std::byte>{made.leased, data} : std::move(made.block),
          scope.device(), transfer_access::at(std::move(made.ready))};
}

device_block try_allocate_device(std::size_t nbytes, int device) {
  check_device(device);
  const bool small = nbytes > 0 && nbytes <= largest_from_slabs;
  return {small ? cache_of(device).cached_from_slabs(nbytes) : nullptr, device};
}

std::size_t device_reserved() {
  return sum_over_devices([](device_cache& each) {
    try {
      return each.reserved_bytes();
    } catch (const std::exception&) {  // The counters stay readable after a fault.
      return each.in_use_bytes();
    }
  });
}

}  // namespace streamcopy
