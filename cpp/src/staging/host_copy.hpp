#pragma once

#include "layout/layout.hpp"
#include "staging/byte_copy.hpp"
#include "staging/workers.hpp"

#include <streamcopy/batch.hpp>

#include <span>

namespace streamcopy::detail {

/// Starts a copy between host views, on the workers if it is large.
[[nodiscard]] task_group start_host_copy(layout what, cache_use how);

/// The same for pieces, which the group keeps.
[[nodiscard]] task_group start_host_copy(std::vector<piece> pieces, cache_use how);

}  // namespace streamcopy::detail
