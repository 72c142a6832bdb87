#include "plan/views.hpp"

#include "kernels/copy.hpp"
#include "layout/boxes.hpp"

namespace streamcopy::detail {
namespace {

constexpr std::size_t few_calls = 8;
constexpr std::size_t many_calls = 16384;  // Worth waiting for the kernel to load.

struct direct_route {
  plan summary;
  std::size_t calls{1};
  route contiguous{route::none};
};

direct_route route_directly(const layout& what, const memory_facts& dst, const memory_facts& src,
                            kernel_use wish, const call_facts& facts) {
  const bool to_peer = needs_peer_call(dst, src, facts.stream.capturing);
  const route by_rule = facts.route_for(what.run_bytes);
  if (what.contiguous()) {
    return to_peer ? direct_route{peer_plan} : direct_route{describe(by_rule, facts), 1, by_rule};
  }
  const boxes shape{what};
  const std::size_t calls = shape.calls();
  if (calls > few_calls && wish != kernel_use::never &&
      kernel_serves(what, dst, src, facts.device) &&
      facts.kernels.why_not(calls > many_calls ? load_when::needed : load_when::idle) == nullptr) {
    return {{.api = api::kernel, .reason = "the layout would take many 2D copies"}};
  }
  if (to_peer) return {peer_plan, calls};
  if (shape.rows.extent == 1) return {describe(by_rule, facts), calls};
  return {{.api = api::memcpy_async, .reason = "a view takes 2D or 3D copies"}, calls};
}

/// The route between staging and the device. A contiguous one is judged by its first chunk.
direct_route route_staged(view_step& step, kernel_use wish, const call_facts& facts) {
  layout& what = step.job.what;
  const side staged = step.staged_side();
  what.arrange(other(staged));
  const std::size_t nbytes = what.nbytes();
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
  step.summary = found.summary;
  return step;
}

}  // namespace streamcopy::detail
