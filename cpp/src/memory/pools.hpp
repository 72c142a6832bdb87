#pragma once

#include "driver/context.hpp"
#include "memory/arena.hpp"

#include <functional>

namespace streamcopy::detail {

/// Pins a slab for all devices. Returns null if there is no memory to pin.
[[nodiscard]] std::byte* pin_slab(std::size_t nbytes);

/// Frees an arena's unused slabs, and returns how many bytes that was. The caller has a
/// `blocking_permit`. A slab that the driver will not free goes back into the arena.
std::size_t free_unused(arena& slabs, const std::function<CUresult(std::byte*)>& free_slab);
std::size_t unpin_unused(arena& slabs);

[[nodiscard]] arena& pinned_cache();

void trim_device_memory();
[[nodiscard]] std::size_t device_bytes_in_use() noexcept;

/// Lets `device` reach, or no longer reach, the stream-ordered pool of `peer`.
void set_pool_access(int device, int peer, bool allowed);

/// Tries `allocate` until it gives an address: at once, after pending releases have had a moment,
/// and after a trim. Then it throws `out_of_memory`.
[[nodiscard]] std::byte* allocate_or_reclaim(std::size_t nbytes, const char* kind,
                                             const std::function<std::byte*()>& allocate);

}  // namespace streamcopy::detail
