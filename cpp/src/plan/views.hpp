#pragma once

#include "plan/plan.hpp"
#include "plan/staging.hpp"

namespace streamcopy::detail {

/// The most 2D copies for one `copy`.
inline constexpr std::size_t most_calls_a_copy = 16384;

/// Adds the steps for a pair of views. The first that applies: the rule if it is contiguous, the
/// kernel if it is quicker, 2D or 3D copies. Throws if it would take more than `most_calls`.
void plan_view(plan& out, located_view& job, const call_facts& facts,
               std::size_t most_calls = most_calls_a_copy, const operand_names& names = {});

/// Whether a batch copies a pair of views as `copy` would, instead of as one piece for each run.
[[nodiscard]] bool keeps_view_whole(const located_view& job, const call_facts& facts) noexcept;

/// Adds one launch for a view: by tiles if it is a transposition, or else unit by unit.
void plan_view_kernel(plan& out, located_view job, const call_facts& facts);

}  // namespace streamcopy::detail
