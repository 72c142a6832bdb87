#pragma once

#include "ops/call.hpp"
#include "plan/schedule.hpp"

// Every copy is a request, which is planned from facts and then executed under one guard.
namespace streamcopy::detail {

/// Enough for contiguous copies.
[[nodiscard]] call_facts gather_facts(const stream_scope& stream);

/// The same, and what the choice of the kernel depends on.
[[nodiscard]] call_facts gather_facts(const stream_scope& stream, kernel_use wish);

/// Plans a request. It loads and queues nothing.
[[nodiscard]] schedule plan_request(const request& asked, const call_facts& facts);

/// Plans a request, loads the kernels if the plan needs them, and executes it.
transfer run(const request& asked, call_facts facts, const stream_scope& stream, call_terms terms,
             const char* trace_name);

/// The same for a request of one contiguous view, which needs no lists.
transfer run(const view_step& only, const call_facts& facts, const stream_scope& stream,
             call_terms terms);

}  // namespace streamcopy::detail
