#pragma once

#include "support/basics.hpp"

// One thread's copy of one range, and what it leaves in the CPU's caches. The link reads and writes
// lines in a core's own cache at about half its speed, so staging memory is kept out of them.
namespace streamcopy::detail {

struct cache_use {
  bool streaming_stores{};  ///< Past the cache: no read of the old contents, and nothing evicted.
  bool evict_source{};      ///< Out of this core's cache once it has been read.
  bool evict_destination{};
};

/// Slower for a core than streaming, but it spares the memory.
inline constexpr cache_use through_shared_cache{.evict_destination = true};

/// Streaming pays once a call moves more than the caller's cache would keep anyway.
constexpr cache_use for_host_copy(std::size_t call_bytes) noexcept {
  return {.streaming_stores = call_bytes >= 4 * mib};
}

/// The driver reads a small block itself, with the caller's core.
constexpr cache_use for_upload(std::size_t call_bytes) noexcept {
  return {.streaming_stores = call_bytes > 64 * kib};
}

/// In a larger call, later chunks push the earlier ones out for free.
constexpr cache_use for_download(std::size_t call_bytes) noexcept {
  return {for_host_copy(call_bytes).streaming_stores, call_bytes <= 32 * mib};
}

void copy_bytes(std::byte* dst, const std::byte* src, std::size_t nbytes, cache_use how) noexcept;

/// Call it before telling another thread of the bytes: streaming stores are not ordered.
void publish(cache_use how) noexcept;

}  // namespace streamcopy::detail
