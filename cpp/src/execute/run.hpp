#pragma once

#include "kernels/launch.hpp"
#include "memory/device_memory.hpp"
#include "plan/plan.hpp"

#include <streamcopy/error.hpp>

namespace streamcopy::detail {

[[nodiscard]] policy current_policy();

/// Enough for contiguous copies.
[[nodiscard]] call_facts gather_facts(const stream_call& call, read_mode read);

/// The same, and what the choice of the kernel depends on.
[[nodiscard]] call_facts gather_facts(const stream_call& call, read_mode read, kernel_use kernel);

/// The only executor. It waits for each operand's history once, queues the steps, and fills one
/// slot of the stream's timeline. The plan's kernels must be loaded. `name` is for profilers.
transfer run(const plan& steps, stream_call& call, call_terms& terms,
             const std::shared_ptr<allocation>& scratch, const char* name);

/// Null if there is none to be had at once.
[[nodiscard]] std::shared_ptr<allocation> try_allocate_scratch(stream_call& call,
                                                               std::size_t nbytes);

/// Calls `planner(plan, facts)` on an empty plan. It loads and queues nothing.
template <class Planner>
plan make_plan(const call_facts& facts, Planner& planner) {
  plan made;
  planner(made, facts);
  if (facts.kernel == kernel_use::always && made.nbytes > 0) require_kernels(facts.kernels);
  return made;
}

/// The same, and loads the kernels that the plan needs. If they do not load, it plans without them.
template <class Planner>
plan make_runnable_plan(stream_call& call, call_facts& facts, Planner& planner) {
  plan made = make_plan(facts, planner);
  if (made.needs_copy_kernels && !facts.kernels.loaded) {
    facts.kernels = load_kernels(call, kernel_set::copy);
    if (!facts.kernels.loaded) made = make_plan(facts, planner);
  }
  return made;
}

/// Plans and runs. If scratch memory is not free at once, it plans for as little as it can.
template <class Planner>
transfer plan_and_run(stream_call& call, call_facts facts, call_terms& terms, const char* name,
                      Planner planner) {
  plan made = make_runnable_plan(call, facts, planner);
  auto scratch = made.scratch_bytes > 0 ? try_allocate_scratch(call, made.scratch_bytes) : nullptr;
  if (made.scratch_bytes > 0 && !scratch) {
    facts.has_scratch = false;
    made = make_runnable_plan(call, facts, planner);
    scratch = allocate_on(call, made.scratch_bytes);
  }
  return run(made, call, terms, scratch, name);
}

/// From any kind of options, whose owner it takes.
template <class Options>
call_terms terms_from(Options& options) noexcept {
  return {std::move(options.held), options.after,
          options.wait_producer ? wait_depth::everything : wait_depth::allocation};
}

}  // namespace streamcopy::detail
