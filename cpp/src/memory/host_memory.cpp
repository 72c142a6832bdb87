#include "memory/host_memory.hpp"

#include "driver/wait_gate.hpp"
#include "memory/slab_pool.hpp"
#include "support/config.hpp"
#include "support/message.hpp"

#include <streamcopy/error.hpp>
#include <streamcopy/memory.hpp>

#include <sys/mman.h>
#include <unistd.h>

namespace streamcopy {
namespace detail {
namespace {

struct pinned_source {
  static constexpr bool tidied = true;

  static raw_memory obtain(std::size_t nbytes) { return map_host(nbytes); }
  static void release(const raw_memory& slab) { free_host(slab); }
};

struct pageable_source {
  static constexpr bool tidied = true;

  static raw_memory obtain(std::size_t nbytes) {
    void* base = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) return {};
    madvise(base, nbytes, MADV_HUGEPAGE);
    return {static_cast<std::byte*>(base), nbytes, true};
  }
  static void release(const raw_memory& slab) { munmap(slab.base, slab.nbytes); }
};

template <slab_source Source, setting Limit>
class host_cache final : public cache {
 public:
  slab_pool<Source> pool{2 * mib};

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
  bool tidy() override { return pool.tidy(configured(Limit)); }

 private:
  /// Sizes that keep growing never fit what is cached, so it must not pile up behind them.
  void make_room(std::size_t nbytes) {
    const std::size_t taken = pool.slabs().taken_bytes();
    const std::size_t added = pool.slabs().slab_bytes_for(nbytes);
    const std::size_t most_bytes = (2 * std::max(peak_bytes_.load(), taken + nbytes)) + (32 * mib);
    const std::size_t keep_bytes = std::min(most_bytes - added, taken + configured(Limit));
    pool.shrink_to(keep_bytes, freeing::quiet);
    if (pool.slabs().capacity_bytes() <= keep_bytes) return;
    // Memory that the driver could not map. Pinning is about to hold up other threads anyway.
    if (const blocking_permit permit; permit) pool.shrink_to(keep_bytes, freeing::blocking);
  }

  std::once_flag enlisted_;
  std::atomic<std::size_t> peak_bytes_{0};
};

auto& pinned() { return immortal<host_cache<pinned_source, setting::pinned_cache>>(); }
auto& pageable() { return immortal<host_cache<pageable_source, setting::host_cache>>(); }

}  // namespace

std::shared_ptr<std::byte> try_allocate_pinned(std::size_t nbytes) {
  return pinned().allocate(nbytes);
}

bool is_own_pinned(std::uintptr_t address, std::size_t nbytes) {
  return pinned().pool.slabs().has(address, nbytes);
}

std::size_t pinned_bytes() { return pinned().pool.slabs().capacity_bytes(); }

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

std::shared_ptr<std::byte> allocate_pageable(std::size_t nbytes) {
  using namespace detail;
  static_cast<void>(driver());
  if (nbytes == 0) return {};
  if (auto block = nbytes >> 56 == 0 ? pageable().allocate(nbytes) : nullptr) return block;
  throw out_of_memory{message("cannot allocate ", nbytes, " bytes of host memory; ask for less")};
}

std::size_t pageable_bytes() { return detail::pageable().pool.slabs().capacity_bytes(); }

}  // namespace streamcopy
