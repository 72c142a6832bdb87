#pragma once

#include "sync/stream_call.hpp"

namespace streamcopy::detail {

inline constexpr std::size_t staging_slab_bytes = 4 * mib;

struct staging_block {
  block memory;
  bool pinned{true};

  explicit operator bool() const noexcept { return static_cast<bool>(memory); }
};

/// Pinned memory within the budget, at most a slab of it, or nothing if the budget is used up or
/// the link may soon free some. A graph keeps its blocks for good, so those are outside the budget.
[[nodiscard]] staging_block try_acquire_staging(stream_call& call, std::size_t nbytes);

/// The same, but it waits. If the stream has drained and the budget is still used up, because
/// stalled streams hold it all or nothing can be pinned, the block is pageable.
[[nodiscard]] staging_block acquire_staging(stream_call& call, std::size_t nbytes);

/// Any size, from outside the budget if need be, or else pageable.
[[nodiscard]] staging_block acquire_staging_at_once(stream_call& call, std::size_t nbytes);

/// Pins the first slab for the current device ahead of time.
void prepare_staging(int device);

[[nodiscard]] std::size_t staging_bytes();
[[nodiscard]] std::size_t staging_bytes_in_use();

}  // namespace streamcopy::detail
