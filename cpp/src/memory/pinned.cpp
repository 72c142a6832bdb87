#include "memory/pinned.hpp"

#include "driver/wait_gate.hpp"
#include "memory/slab_pool.hpp"
#include "support/config.hpp"

#include <streamcopy/memory.hpp>

#include <unistd.h>

namespace streamcopy {
namespace detail {
namespace {

struct pinned_source {
  static constexpr bool tidied = true;

  static raw_memory obtain(std::size_t nbytes) { return map_host(nbytes); }
  static void release(const raw_memory& slab) { free_host(slab); }
};

class pinned_cache final : public cache {
 public:
  slab_pool<pinned_source> pool{2 * mib};

  std::shared_ptr<std::byte> allocate(std::size_t nbytes) {
    auto block = pool.take(nbytes);
    if (!block) {
      std::call_once(enlisted_, [this] { enlist(); });
      make_room(nbytes);
      block = pool.grow(nbytes);
    }
    if (block) peak_bytes_ = std::max(peak_bytes_.load(), pool.slabs().taken_bytes());
    return block;
  }

  void empty(freeing how) override { pool.shrink_to(0, how); }
  bool tidy() override { return pool.tidy(configured(setting::pinned_cache)); }

 private:
  /// Sizes that keep growing never fit what is cached, so it must not pile up behind them.
  void make_room(std::size_t nbytes) {
    const std::size_t taken = pool.slabs().taken_bytes();
    const std::size_t added = pool.slabs().slab_bytes_for(nbytes);
    const std::size_t most_bytes = (2 * std::max(peak_bytes_.load(), taken + nbytes)) + (32 * mib);
    const std::size_t keep_bytes =
        std::min(most_bytes - added, taken + configured(setting::pinned_cache));
    pool.shrink_to(keep_bytes, freeing::quiet);
    if (pool.slabs().capacity_bytes() <= keep_bytes) return;
    // Memory that the driver could not map. Pinning is about to hold up other threads anyway.
    if (const blocking_permit permit; permit) pool.shrink_to(keep_bytes, freeing::blocking);
  }

  std::once_flag enlisted_;
  std::atomic<std::size_t> peak_bytes_{0};
};

}  // namespace

std::shared_ptr<std::byte> try_allocate_pinned(std::size_t nbytes) {
  return immortal<pinned_cache>().allocate(nbytes);
}

bool is_own_pinned(std::uintptr_t address, std::size_t nbytes) {
  return immortal<pinned_cache>().pool.slabs().has(address, nbytes);
}

std::size_t pinned_bytes() { return immortal<pinned_cache>().pool.slabs().capacity_bytes(); }

}  // namespace detail

std::shared_ptr<std::byte> allocate_pinned(std::size_t nbytes) {
  using namespace detail;
  static_cast<void>(driver());  // Even an empty allocation reports a missing driver or a fork.
  std::shared_ptr<std::byte> block;
  if (nbytes == 0) return block;
  static const auto physical_bytes =
      static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  const bool could_fit = nbytes < physical_bytes;
  const auto allocate = [&] { return could_fit && (block = try_allocate_pinned(nbytes)); };
  if (!allocate()) allocate_or_reclaim(nbytes, "pinned", allocate, [&] { return could_fit; });
  return block;
}

}  // namespace streamcopy
