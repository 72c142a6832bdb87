#include "plan/schedule.hpp"

namespace streamcopy::detail {
namespace {

plan summarise(const indexed_rows& job, const call_facts& facts) {
  if (job.dst.device_index || job.src.device_index) {
    return {.api = api::kernel, .reason = "the index is on the device"};
  }
  plan found{.api = api::kernel, .reason = "one launch moves many rows"};
  if (job.chosen == path::direct) return found;
  const std::size_t row_bytes = job.parts.front().nbytes;
  if (is_one_range(job.chosen == path::upload ? job.dst : job.src, row_bytes)) {
    found = describe(facts.route_for(facts.chunk_bytes_for(job.count * row_bytes)), facts);
  }
  found.staged = true;
  return found;
}

/// The route of the first driver call.
plan summarise(const schedule& made, const request& asked, const call_facts& facts) {
  if (made.bounced_layers) {
    return {.api = api::kernel,
            .reason = "a kernel rearranges the rows on the device, and long ranges cross the link"};
  }
  if (asked.indexed) return summarise(*asked.indexed, facts);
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
    made.scratch_bytes = std::max(made.scratch_bytes, made.views.back().scratch_bytes);
  }
  if (made.direct.api == api::kernel) made.bounced = range_to_bounce(asked.direct, facts);
  if (made.bounced) {
    made.direct.reason =
        "a kernel rearranges the pieces on the device, and one range crosses the link";
    made.scratch_bytes =
        std::max(made.scratch_bytes, std::min(made.bounced->nbytes, window_bytes) + 16);
  }
  if (asked.indexed) made.bounced_layers = plan_bounce(*asked.indexed, facts);
  if (made.bounced_layers) made.scratch_bytes = made.bounced_layers->scratch_bytes();
  made.summary = summarise(made, asked, facts);
  const auto is_kernel = [](const plan& route) { return route.api == api::kernel; };
  made.uses_kernel =
      is_kernel(made.summary) || is_kernel(made.direct) ||
      std::ranges::any_of(made.views, is_kernel, &view_step::summary) ||
      std::ranges::any_of(made.uploads.chunks(), is_kernel, &packing::chunk::route) ||
      std::ranges::any_of(made.downloads.chunks(), is_kernel, &packing::chunk::route);
  return made;
}

bool kernel_takes(const indexed_rows& job, const request::terms& asked,
                  const call_facts& facts) noexcept {
  const auto reachable = [&](const indexed_rows::operand& each) {
    return (!job.groups.empty() || each.memory.reachable_from(facts.device)) &&
           (!each.device_index || each.device_index->reachable_from(facts.device));
  };
  const batch_shape layers = shape_of(job.groups, 1, facts.device);
  const bool from_host = job.groups.empty() ? on_host(job.src.memory.kind) : layers.from_host;
  return asked.wish != kernel_use::never && !(asked.read == read_mode::now && from_host) &&
         layers.reachable && reachable(job.dst) && reachable(job.src) &&
         facts.kernels.why_not(load_when::needed) == nullptr;
}

std::optional<path> path_as_rows(const indexed_rows& job, std::size_t row_bytes,
                                 const request::terms& asked, const call_facts& facts) {
  if (!job.groups.empty()) {
    const plan for_runs =
        plan_pieces(shape_of(job.groups, job.count, facts.device), asked.wish, facts);
    const bool served = for_runs.api == api::kernel && kernel_takes(job, asked, facts);
    return served ? std::optional{path::direct} : std::nullopt;
  }
  constexpr std::size_t many_rows = 512;
  constexpr std::size_t widest_staged_bytes = 2 * kib;
  if (job.count < many_rows || job.parts.size() > 1 || job.parts.front().nbytes != row_bytes ||
      (job.dst.numbers.empty() && job.src.numbers.empty())) {
    return {};
  }
  const auto here = [&](const indexed_rows::operand& each) {
    return each.memory.kind == memory_kind::device && each.memory.device == facts.device;
  };
  const auto pageable = [](const indexed_rows::operand& each) {
    return each.memory.kind == memory_kind::pageable && !each.memory.device_writes;
  };
  const bool up = pageable(job.src) && here(job.dst) && asked.read != read_mode::stream;
  const bool down = pageable(job.dst) && here(job.src);
  const bool staged = (up || down) && row_bytes <= widest_staged_bytes && !facts.stream.capturing;
  if (!staged && !(here(job.dst) && here(job.src))) return {};
  const batch_shape shape{job.count, job.count * row_bytes, row_bytes, true, up, down};
  const bool served = staged && is_one_range(up ? job.dst : job.src, row_bytes)
                          ? asked.wish != kernel_use::always
                          : plan_pieces(shape, asked.wish, facts).api == api::kernel;
  if (!served) return {};
  if (!staged) return path::direct;
  return up ? path::upload : path::download;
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
