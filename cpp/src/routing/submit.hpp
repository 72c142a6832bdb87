#pragma once

#include "driver/context.hpp"

#include <streamcopy/batch.hpp>
#include <streamcopy/plan.hpp>

#include <span>

namespace streamcopy::detail {

[[nodiscard]] policy current_policy();

/// The rule's answer for one range, with its reason.
[[nodiscard]] plan plan_contiguous(std::size_t nbytes, stream_facts stream);

/// Queues one range by a given route. The stream's context must be current.
void submit(const piece& what, route how, CUstream stream);

/// Queues one range by the rule.
inline void submit(const piece& what, const stream_scope& stream) {
  submit(what, choose_route(what.nbytes, stream.facts(), current_policy()), stream.handle());
}

/// Queues non-empty pieces through the batch call, each flagged by its own size.
void submit_batch(std::span<const piece> pieces, const stream_scope& stream);

}  // namespace streamcopy::detail
