#pragma once

#include "layout/host_work.hpp"
#include "staging/byte_copy.hpp"
#include "staging/workers.hpp"

namespace streamcopy::detail {

/// Starts filling a staging block, or for `side::dst` emptying it, on the workers if it is large.
/// `work` must outlive the group.
[[nodiscard]] task_group start_host_copy(const host_work& work, side staged, std::byte* block,
                                         cache_use how);

/// Makes a copy that has no staged side. It can be interrupted.
void copy_on_host(const host_work& work, std::size_t nbytes);

}  // namespace streamcopy::detail
