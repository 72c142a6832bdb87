#include "staging/pool.hpp"

#include "driver/devices.hpp"
#include "memory/host_memory.hpp"
#include "memory/slab_pool.hpp"
#include "support/config.hpp"
#include "support/waiting.hpp"
#include "sync/background.hpp"

#include <streamcopy/device.hpp>
#include <streamcopy/memory.hpp>

#include <unistd.h>

#include <array>

namespace streamcopy::detail {
namespace {

std::atomic<std::size_t> claimed_bytes{0};  // Includes slabs that are being pinned.

/// Only mapped memory can be asked for on a given node.
bool has_several_nodes() {
  static const bool more_than_one = ::access("/sys/devices/system/node/node1", F_OK) == 0;
  return more_than_one || traits_of(current_device()).host_node() > 0;
}

/// Pins within the budget, which is what bounds this cache.
struct budgeted_source {
  static constexpr bool tidied = false;

  static raw_memory obtain(std::size_t nbytes) {
    raw_memory slab;
    const auto settle = [&](std::atomic<std::size_t>* total) {
      if (slab.base == nullptr) *total -= nbytes;
    };
    const std::size_t wanted = claimed_bytes += nbytes;
    const std::unique_ptr<std::atomic<std::size_t>, decltype(settle)> claim{&claimed_bytes, settle};
    if (wanted <= configured(setting::staging_budget))
      slab = (has_several_nodes() ? map_host : allocate_host)(nbytes);
    return {slab.base, slab.nbytes, slab.mapped};
  }

  static void release(const raw_memory& slab) {
    free_host(slab);
    claimed_bytes -= slab.nbytes;
  }
};

/// A pool for each NUMA node that has a GPU. They share the budget.
class staging_cache final : public cache {
 public:
  /// From the device's own node, or with `anywhere` from any.
  staging_block take(std::size_t nbytes, int device, bool anywhere = false) {
    // The slabs exceed the budget only if it was lowered after they were pinned.
    if (total(&arena::taken_bytes) + nbytes > configured(setting::staging_budget)) return {};
    block found = pool_of(device).take(nbytes);
    for (std::size_t i = 0; !found && anywhere && i < pools_.size(); ++i)
      found = pools_[i].take(nbytes);
    return {std::move(found)};
  }

  /// The device must be current.
  staging_block grow(std::size_t nbytes, int device) {
    std::call_once(enlisted_, [this] { enlist(); });
    return {pool_of(device).grow(nbytes)};
  }

  void empty(freeing how) override {
    for (auto& each : pools_) each.shrink_to(0, how);
  }

  std::size_t total(std::size_t (arena::*count)() const noexcept) {
    std::size_t sum = 0;
    for (auto& each : pools_) sum += (each.slabs().*count)();
    return sum;
  }

  slab_pool<budgeted_source>& pool_of(int device) {
    return pools_[static_cast<std::size_t>(traits_of(device).host_node()) % pools_.size()];
  }

 private:
  struct node_pool : slab_pool<budgeted_source> {
    node_pool() : slab_pool{staging_slab_bytes} {}
  };

  std::array<node_pool, 8> pools_;
  std::once_flag enlisted_;
};

staging_cache& staging_pools() { return immortal<staging_cache>(); }

struct pageable_blocks final : block_source {
  static constexpr std::align_val_t alignment{arena::alignment};

  staging_block make(std::size_t nbytes) {
    return {{{static_cast<std::byte*>(::operator new(nbytes, alignment)), nbytes}, *this}, false};
  }
  void take_back(std::span<std::byte> unused) noexcept override {
    ::operator delete(unused.data(), alignment);
  }
};

/// Pinning a slab takes some 3 ms. A link that has this much to read frees one much sooner.
constexpr std::size_t enough_ahead_bytes = 6 * staging_slab_bytes;
constexpr std::chrono::milliseconds longest_wait_for_the_link{1};

enum class pinning : std::uint8_t { unless_far_ahead, if_needed };

staging_block take_or_pin(stream_call& call, std::size_t nbytes, pinning when) {
  if (call.capturing()) return {allocate_pinned_block(nbytes)};
  const int device = call.device();
  if (auto found = staging_pools().take(nbytes, device)) return found;
  call.timeline()->collect();  // Far cheaper than pinning.
  if (auto found = staging_pools().take(nbytes, device)) return found;
  if (when == pinning::if_needed || call.timeline()->held_bytes() < enough_ahead_bytes) {
    if (auto found = staging_pools().grow(nbytes, device)) return found;
  }
  return staging_pools().take(nbytes, device, true);
}

}  // namespace

staging_block try_acquire_staging(stream_call& call, std::size_t nbytes) {
  return take_or_pin(call, nbytes, pinning::unless_far_ahead);
}

staging_block acquire_staging(stream_call& call, std::size_t nbytes) {
  if (auto found = try_acquire_staging(call, nbytes)) return found;
  for (backoff waiting; call.timeline()->held_bytes() >= enough_ahead_bytes &&
                        waiting.waited() < longest_wait_for_the_link;
       waiting.pause()) {
    if (auto found = try_acquire_staging(call, nbytes)) return found;
  }
  if (auto found = take_or_pin(call, nbytes, pinning::if_needed)) return found;
  const transfer own_work = transfer_access::at(call.record());
  for (backoff waiting;; waiting.pause()) {
    const bool drained = own_work.done();
    collect_all();
    if (auto found = staging_pools().take(nbytes, call.device(), true)) return found;
    if (drained && waiting.waited() > std::chrono::microseconds{300}) {
      own_work.wait();  // Reports a stream that has failed.
      return immortal<pageable_blocks>().make(nbytes);
    }
  }
}

staging_block acquire_staging_at_once(stream_call& call, std::size_t nbytes) {
  if (nbytes <= staging_slab_bytes || call.capturing()) {
    if (auto found = take_or_pin(call, nbytes, pinning::if_needed)) return found;
  }
  block pinned = try_allocate_pinned(nbytes);
  return pinned ? staging_block{std::move(pinned)} : immortal<pageable_blocks>().make(nbytes);
}

void prepare_staging(int device) {
  if (staging_pools().pool_of(device).slabs().capacity_bytes() > 0) return;
  static_cast<void>(staging_pools().grow(0, device));
}

std::size_t staging_bytes() { return staging_pools().total(&arena::capacity_bytes); }

std::size_t staging_bytes_in_use() { return staging_pools().total(&arena::taken_bytes); }

}  // namespace streamcopy::detail
