#pragma once

#include "driver/pointers.hpp"
#include "lifetime/guard.hpp"
#include "memory/arena.hpp"

#include <memory>

namespace streamcopy::detail {

inline constexpr std::size_t staging_slab_bytes = 4 * mib;

struct staging_block {
  std::shared_ptr<std::byte> data;
  bool pinned{true};

  explicit operator bool() const noexcept { return data != nullptr; }
  [[nodiscard]] const memory_facts& facts() const noexcept {
    return pinned ? own_pinned_memory : pageable_memory;
  }
};

/// Pinned memory within the budget, at most a slab of it, or nothing if the budget is used up.
/// A graph keeps its blocks for good, so those are outside the budget.
[[nodiscard]] staging_block try_acquire_staging(guard& call, std::size_t nbytes);

/// The same, but it waits. If the stream drains and there is still none, because stalled streams
/// hold it all or nothing can be pinned, the block is pageable: slower, but nobody starves.
[[nodiscard]] staging_block acquire_staging(guard& call, std::size_t nbytes);

/// Pins the first slab ahead of time.
void prepare_staging();

/// The caller has a `blocking_permit`.
void trim_staging();

[[nodiscard]] const arena& staging_slabs();

}  // namespace streamcopy::detail
