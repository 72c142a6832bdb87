#pragma once

#include "layout/layout.hpp"
#include "staging/workers.hpp"

#include <streamcopy/batch.hpp>

#include <span>

namespace streamcopy::detail {

enum class stores : std::uint8_t {
  cached,
  streaming,  ///< Past the cache: no read of the old contents, and nothing evicted.
};

/// For staging: the link reads slowly from lines that are in the workers' caches.
inline constexpr stores stores_for_upload = stores::streaming;

/// For the caller's memory: streaming pays once a call moves more than a core's cache would keep.
constexpr stores stores_for(std::size_t call_bytes) noexcept {
  return call_bytes >= 4 * mib ? stores::streaming : stores::cached;
}

/// Starts a copy between host views, on the workers if it is large.
[[nodiscard]] task_group start_host_copy(layout what, stores how);

/// The same for pieces, which the group keeps.
[[nodiscard]] task_group start_host_copy(std::vector<piece> pieces, stores how);

}  // namespace streamcopy::detail
