#include "plan/views.hpp"

#include "kernels/views.hpp"
#include "layout/boxes.hpp"

namespace streamcopy::detail {
namespace {

constexpr std::size_t few_calls = 8;
constexpr std::size_t short_run_bytes =
    256;  // Below this, neither an engine nor a kernel fills the link.

struct direct_route {
  plan summary;
  std::size_t calls{1};
  route contiguous{route::none};
  std::size_t scratch_bytes{};
};

/// When the kernel is worth loading, if it is quicker than 2D copies at all.
std::optional<load_when> kernel_wins(const layout& what, std::size_t calls, bool crosses_link) {
  constexpr std::size_t ns_a_call = 2500;
  constexpr std::size_t worth_waiting_ns = 40'000'000;
  const std::size_t runs = what.nbytes() / what.run_bytes;
  const std::size_t runs_ns = crosses_link ? 5 * runs : runs / 2;
  const std::size_t bytes_ns = what.nbytes() / (crosses_link ? 50 : 2000);
  if (calls <= few_calls && runs_ns < 10'000 + bytes_ns) return {};
  return (calls * ns_a_call) + runs_ns > worth_waiting_ns ? load_when::needed : load_when::idle;
}

/// The scratch memory for crossing the link with plain copies, or zero if that does not pay.
std::size_t bytes_to_bounce(const layout& what, const memory_facts& dst, const memory_facts& src,
                            const call_facts& facts) {
  const bool up = on_host(src.kind);
  const std::size_t nbytes = what.nbytes();
  if (up == on_host(dst.kind) || what.run_bytes >= short_run_bytes || nbytes < 64 * kib ||
      !facts.has_scratch) {
    return 0;
  }
  const std::size_t range_bytes = what.bounds(up ? side::src : side::dst).nbytes;
  const bool dense = range_bytes <= (up ? 4 : 1) * nbytes;  // A download may write no gap.
  return dense ? std::min(range_bytes, window_bytes) + 16 : 0;
}

direct_route route_directly(const layout& what, const memory_facts& dst, const memory_facts& src,
                            kernel_use wish, const call_facts& facts) {
  const bool to_peer = needs_peer_call(dst, src, facts.stream.capturing);
  const route by_rule = facts.route_for(what.run_bytes);
  if (what.contiguous()) {
    return to_peer ? direct_route{peer_plan} : direct_route{describe(by_rule, facts), 1, by_rule};
  }
  const boxes shape{what};
  const std::size_t calls = shape.calls();
  const auto urgency = kernel_wins(what, calls, on_host(dst.kind) || on_host(src.kind));
  if (urgency && wish != kernel_use::never && kernel_serves(what, dst, src, facts.device) &&
      facts.kernels.why_not(*urgency) == nullptr) {
    const std::size_t scratch_bytes = bytes_to_bounce(what, dst, src, facts);
    return {{.api = api::kernel,
             .reason =
                 scratch_bytes > 0
                     ? "a kernel rearranges the view on the device, and one range crosses the link"
                     : "2D copies would be too many, or too narrow"},
            1,
            route::none,
            scratch_bytes};
  }
  if (to_peer) return {peer_plan, calls};
  if (shape.rows.extent == 1) return {describe(by_rule, facts), calls};
  return {{.api = api::memcpy_async, .reason = "a view takes 2D or 3D copies"}, calls};
}

/// The route between staging and the device. A contiguous one is judged by its first chunk.
direct_route route_staged(view_step& step, kernel_use wish, const call_facts& facts) {
  layout& what = step.job.what;
  const side staged = step.staged_side();
  const std::size_t nbytes = what.nbytes();
  // The GPU rearranges short runs far faster than the host, which then only copies a range.
  const bool on_gpu =
      !what.contiguous() && nbytes >= mib && what.run_bytes <= 16 &&
      what.bounds(staged).nbytes == nbytes && wish != kernel_use::never && facts.has_scratch &&
      !facts.stream.capturing && facts.kernels.why_not(load_when::idle) == nullptr &&
      kernel_serves(what, own_pinned_memory, staged == side::src ? step.job.dst : step.job.src,
                    facts.device);
  what.arrange(on_gpu ? staged : other(staged));
  step.chunk_bytes = facts.chunk_bytes_for(nbytes);
  layout device_side = what.packed(staged, nullptr);
  if (device_side.contiguous() && nbytes > step.chunk_bytes) {
    device_side.run_bytes = partition{what, step.chunk_bytes}.part(0).nbytes();
  }
  direct_route found =
      staged == side::src
          ? route_directly(device_side, step.job.dst, own_pinned_memory, wish, facts)
          : route_directly(device_side, own_pinned_memory, step.job.src, wish, facts);
  found.summary.staged = true;
  found.scratch_bytes = std::min(found.scratch_bytes, step.chunk_bytes + 16);
  if (staged == side::dst || !what.contiguous() ||
      nbytes > std::min(facts.inline_bytes, step.chunk_bytes)) {
    found.contiguous = route::none;
  }
  return found;
}

}  // namespace

bool kernel_serves(const layout& what, const memory_facts& dst, const memory_facts& src,
                   int device) noexcept {
  return what.axes.size() < kernels::most_axes && dst.reachable_from(device) &&
         src.reachable_from(device);
}

view_step plan_view(located_view job, read_mode read, kernel_use wish, std::size_t most_calls,
                    const call_facts& facts) {
  const bool capturing = facts.stream.capturing;
  view_step step{std::move(job)};
  auto& [what, dst, src, dst_name, src_name] = step.job;
  read = read_mode_for(src, read);
  step.chosen = choose_path(dst.kind, src.kind, read, capturing);
  step.wait_first = step.chosen == path::upload && read == read_mode::stream;
  refuse_partly_pinned(step.chosen, capturing, dst, src, dst_name, src_name);

  direct_route found{host_plan};
  if (step.chosen == path::direct) {
    what.arrange(side::dst);
    found = route_directly(what, dst, src, wish, facts);
    if (found.calls > most_calls && !capturing && (on_host(src.kind) || on_host(dst.kind))) {
      // The host can pack any view. Waiting for the stream first keeps the order.
      step.chosen = on_host(src.kind) ? path::upload : path::download;
      step.wait_first = true;
    }
  }
  if (step.chosen == path::upload || step.chosen == path::download) {
    found = route_staged(step, wish, facts);
  }
  if (found.calls > most_calls) {
    refuse("the layout of ", dst_name, " and ", src_name, " would take ", found.calls,
           " driver calls, and the copy kernel cannot serve it here; make the views contiguous",
           capturing ? ", or pin the host view" : ", or call warm_up() earlier");
  }
  step.single_call = found.contiguous;
  step.scratch_bytes = found.scratch_bytes;
  step.summary = found.summary;
  return step;
}

}  // namespace streamcopy::detail
