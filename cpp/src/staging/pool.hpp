#pragma once

#include "completion/guard.hpp"
#include "memory/arena.hpp"
#include "support/memory_facts.hpp"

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

/// What a call gets if its stream has drained and the budget is still used up, because stalled
/// streams hold it all or nothing can be pinned.
enum class last_resort : std::uint8_t {
  pageable,  ///< Slower, but nobody starves.
  pinned,    ///< From outside the budget, or else an error. A kernel can read it.
};

/// Pinned memory within the budget, at most a slab of it, or nothing if the budget is used up.
/// A graph keeps its blocks for good, so those are outside the budget.
[[nodiscard]] staging_block try_acquire_staging(guard& call, std::size_t nbytes);

/// The same, but it waits.
[[nodiscard]] staging_block acquire_staging(guard& call, std::size_t nbytes,
                                            last_resort otherwise = last_resort::pageable);

/// Pins the first slab for the current device ahead of time.
void prepare_staging(int device);

[[nodiscard]] std::size_t staging_bytes();
[[nodiscard]] std::size_t staging_bytes_in_use();

}  // namespace streamcopy::detail
