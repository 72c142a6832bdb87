#pragma once

#include "driver/context.hpp"
#include "kernels/indices.hpp"
#include "plan/add.hpp"

namespace streamcopy::detail {

/// Launches a plan. `groups` and `scratch` are needed if it may group the rows.
void execute_add(const add_plan& chosen, const add_shape& shape, const kernels::row_pairs& rows,
                 const grouping* groups, std::uintptr_t scratch, const stream_scope& stream);

}  // namespace streamcopy::detail
