#include "plan/schedule.hpp"

namespace streamcopy::detail {
namespace {

/// The route of the first driver call.
plan summarise(const schedule& made, const request& asked) {
  if (asked.indexed) return {.api = api::kernel, .reason = "the index is on the device"};
  const packing& staged = made.uploads.chunks().empty() ? made.downloads : made.uploads;
  plan first = made.direct;
  const auto otherwise = [&](const plan& next) {
    if (first.api == api::none) first = next;
  };
  if (!asked.to_peers.empty()) otherwise(peer_plan);
  if (!staged.chunks().empty()) otherwise(staged.chunks().front().route);
  for (const view_step& each : made.views) otherwise(each.summary);
  if (!asked.on_host.empty()) otherwise(host_plan);
  first.staged = !staged.chunks().empty() ||
                 std::ranges::any_of(made.views, &plan::staged, &view_step::summary);
  return first;
}

}  // namespace

schedule make_schedule(const request& asked, const call_facts& facts) {
  const auto& [read, wish, padded, most_calls] = asked.asked;
  schedule made{.direct = plan_pieces(asked.direct.shape(), wish, facts),
                .uploads = {asked.uploads, path::upload, padded, wish, facts},
                .downloads = {asked.downloads, path::download, padded, wish, facts}};
  for (const located_view& each : asked.views) {
    made.views.push_back(plan_view(each, read, wish, most_calls, facts));
  }
  const auto is_kernel = [](const plan& route) { return route.api == api::kernel; };
  made.uses_kernel =
      asked.indexed || is_kernel(made.direct) ||
      std::ranges::any_of(made.views, is_kernel, &view_step::summary) ||
      std::ranges::any_of(made.uploads.chunks(), is_kernel, &packing::chunk::route) ||
      std::ranges::any_of(made.downloads.chunks(), is_kernel, &packing::chunk::route);
  made.summary = summarise(made, asked);
  return made;
}

bool kernel_takes(const indexed_rows& job, const request::terms& asked,
                  const call_facts& facts) noexcept {
  const auto reachable = [&](const indexed_rows::operand& each) {
    return each.memory.reachable_from(facts.device) &&
           (!each.device_index || each.device_index->reachable_from(facts.device));
  };
  const bool snapshot = asked.read == read_mode::now && on_host(job.src.memory.kind);
  return asked.wish != kernel_use::never && !snapshot && reachable(job.dst) && reachable(job.src) &&
         facts.kernels.why_not(load_when::needed) == nullptr;
}

bool keeps_view_whole(const located_view& job, kernel_use wish, const call_facts& facts) noexcept {
  constexpr std::size_t runs_worth_a_call = 64;
  if (wish == kernel_use::always || job.what.nbytes() / job.what.run_bytes <= runs_worth_a_call) {
    return false;
  }
  // Unless the kernel takes the view, pieces at least share their driver calls.
  const auto packed_away = [&](side staged, const memory_facts& memory) {
    return memory.kind == memory_kind::pageable && !facts.stream.capturing &&
           job.what.packed(staged, nullptr).contiguous();
  };
  return packed_away(side::src, job.src) || packed_away(side::dst, job.dst) ||
         (wish == kernel_use::automatic && facts.kernels.why_not(load_when::needed) == nullptr);
}

}  // namespace streamcopy::detail
