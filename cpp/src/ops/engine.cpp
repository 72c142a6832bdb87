#include "ops/engine.hpp"

#include "kernels/launch.hpp"
#include "ops/execute.hpp"
#include "support/config.hpp"
#include "support/trace.hpp"

namespace streamcopy::detail {
namespace {

constexpr bool drains(const view_step& step) noexcept {
  return step.chosen == path::download || step.chosen == path::host;
}

}  // namespace

policy current_policy() {
  return {driver().has_batch && configured(setting::use_batch) != 0,
          configured(setting::overlap_threshold)};
}

call_facts gather_facts(const stream_scope& stream) {
  return {.stream = stream.facts(),
          .device = stream.device(),
          .has_batch = driver().has_batch,
          .rules = current_policy(),
          .chunk_bytes = configured(setting::chunk_size),
          .inline_bytes = configured(setting::inline_size)};
}

call_facts gather_facts(const stream_scope& stream, kernel_use wish) {
  using enum setting;
  call_facts facts = gather_facts(stream);
  if (wish == kernel_use::never) return facts;
  facts.kernels = look_at_kernels(stream, kernel_set::copy);
  facts.upload = {configured(upload_kernel_min_pieces), configured(upload_kernel_max_size)};
  facts.download = {configured(download_kernel_min_pieces), configured(download_kernel_max_size)};
  facts.on_device = {configured(device_kernel_min_pieces), configured(device_kernel_max_size)};
  return facts;
}

schedule plan_request(const request& asked, const call_facts& facts) {
  if (asked.asked.wish == kernel_use::always && asked.total_bytes > 0) {
    require_kernels(facts.kernels);
  }
  return make_schedule(asked, facts);
}

transfer run(const request& asked, call_facts facts, const stream_scope& stream, call_terms terms,
             const char* trace_name) {
  schedule steps = plan_request(asked, facts);
  if (steps.uses_kernel && !facts.kernels.loaded) {
    facts.kernels = load_kernels(stream, kernel_set::copy);
    if (!facts.kernels.loaded) steps = plan_request(asked, facts);
  }

  buffer scratch;
  std::vector<buffer_use> uses;
  if (steps.scratch_bytes > 0) {
    scratch = buffer_state::try_allocate(stream, steps.scratch_bytes);
    facts.has_scratch = scratch.size() > 0;
    if (!facts.has_scratch) steps = plan_request(asked, facts);
    uses.assign(terms.uses.begin(), terms.uses.end());
    uses.push_back({scratch.id().state, access::write});
    terms.uses = uses;
  }

  const trace_range range{trace_name, asked.total_bytes};
  call current{stream, std::move(terms)};
  const execution with{
      current.guarded(), facts, asked.asked.wish, {scratch.data(), scratch.size()}};
  std::shared_ptr<const late_error> bad_index;
  if (asked.indexed) bad_index = execute(with, *asked.indexed, steps.bounced_layers);
  execute(with, asked.direct, steps.direct.api, steps.bounced);
  execute_to_peers(with, asked.to_peers);
  // What ends with the stream drained goes last, so that the call can end there too.
  for (const view_step& each : steps.views) {
    if (!drains(each)) execute(with, each);
  }
  if (asked.uploads_in_stream_order) with.call.drain();
  execute(with, steps.uploads, path::upload);
  bool drained = !steps.downloads.chunks().empty() || !asked.on_host.empty() ||
                 (asked.indexed && asked.indexed->chosen == path::download);
  execute(with, steps.downloads, path::download);
  for (const view_step& each : steps.views) {
    if (drains(each)) execute(with, each);
    drained = drained || drains(each);
  }
  execute_on_host(with, asked.on_host, asked.total_bytes);

  transfer done = drained ? current.finish() : current.commit();
  transfer_access::watch_for(done, std::move(bad_index));
  return done;
}

transfer run(const view_step& only, const call_facts& facts, const stream_scope& stream,
             call_terms terms) {
  const trace_range range{"streamcopy.copy", only.job.what.run_bytes};
  call current{stream, std::move(terms)};
  execute({current.guarded(), facts, kernel_use::automatic}, only);
  return drains(only) ? current.finish() : current.commit();
}

}  // namespace streamcopy::detail
