#pragma once

#include "plan/plan.hpp"

namespace streamcopy::detail {

/// Adds one launch for a view: by tiles if it is a transposition, or else unit by unit.
void plan_view_kernel(plan& out, located_view job, const call_facts& facts);

}  // namespace streamcopy::detail
