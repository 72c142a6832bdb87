#include "plan/views.hpp"

#include "layout/layout.hpp"

namespace streamcopy::detail {
namespace {

constexpr std::size_t few_calls = 8;
// Below this, neither an engine nor a kernel fills the link.
constexpr std::size_t short_run_bytes = 256;

/// How the GPU moves a view that it can reach.
struct device_route {
  explanation summary;
  std::size_t calls{1};
  std::size_t window{};  ///< If not zero, the host side passes through this much scratch memory.
};

bool kernel_serves(const layout& what, const memory_facts& dst, const memory_facts& src,
                   int device) noexcept {
  return what.axes.size() < kernels::most_axes && dst.reachable_from(device) &&
         src.reachable_from(device);
}

/// A 2D copy takes about the same time for each short run. The kernel's route takes that of the
/// whole range on the host, gaps included, and writes between gaps more slowly than a 2D copy.
bool kernel_beats_2d_copy(const located_view& job, const call_facts& facts) {
  constexpr std::size_t runs_worth_a_launch = 4096;
  const std::size_t nbytes = job.what.nbytes();
  const std::size_t runs = nbytes / job.what.run_bytes;
  const bool up = on_host(job.src.kind);
  if (!up && !on_host(job.dst.kind)) return runs / 2 >= 10'000 + (nbytes / 2000);  // In ns.
  if (runs < runs_worth_a_launch || job.what.run_bytes > facts.view_kernel_pitch_bytes)
    return false;
  if (job.what.axes.size() > 1) return true;  // One 2D copy would not cover it.
  const std::size_t range_bytes = job.what.bounds(up ? side::src : side::dst).nbytes;
  return up ? divide_up(range_bytes, runs) <= facts.view_kernel_pitch_bytes : range_bytes == nbytes;
}

/// When the kernel is worth loading, if it is quicker than 2D copies at all.
std::optional<load_when> kernel_wins(const located_view& job, std::size_t calls,
                                     const call_facts& facts) {
  constexpr std::size_t ns_a_call = 2500;
  constexpr std::size_t worth_waiting_ns = 40'000'000;
  if (calls <= few_calls && !kernel_beats_2d_copy(job, facts)) return {};
  const std::size_t runs = job.what.nbytes() / job.what.run_bytes;
  const std::size_t runs_ns = on_host(job.dst.kind) || on_host(job.src.kind) ? 5 * runs : runs / 2;
  return (calls * ns_a_call) + runs_ns > worth_waiting_ns ? load_when::needed : load_when::idle;
}

/// The scratch memory for crossing the link with plain copies, or zero if that does not pay.
std::size_t window_for(const located_view& job, const call_facts& facts) {
  const bool up = on_host(job.src.kind);
  const std::size_t nbytes = job.what.nbytes();
  if (up == on_host(job.dst.kind) || job.what.run_bytes >= short_run_bytes || nbytes < 64 * kib ||
      !facts.has_scratch) {
    return 0;
  }
  const std::size_t range_bytes = job.what.bounds(up ? side::src : side::dst).nbytes;
  const bool dense = range_bytes <= (up ? 4 : 1) * nbytes;  // A download may write no gap.
  return dense ? std::min(range_bytes, window_bytes) : 0;
}

device_route choose_device_route(const located_view& job, const call_facts& facts) {
  const auto& [what, dst, src] = job;
  const bool to_peer = needs_peer_call(dst, src, facts.stream.capturing);
  if (what.contiguous()) return {to_peer ? by_peer_call : facts.explain_rule(what.run_bytes)};
  const boxes shape{what};
  const std::size_t calls = shape.calls();
  const auto urgency = kernel_wins(job, calls, facts);
  if (urgency && facts.kernel != kernel_use::never && kernel_serves(what, dst, src, facts.device) &&
      facts.kernels.why_not(*urgency) == nullptr) {
    const std::size_t window = window_for(job, facts);
    const char* reason =
        window > 0 ? "a kernel rearranges the view on the device, and one range crosses the link"
                   : "2D copies would be too many, or too narrow";
    return {{.api = api::kernel, .reason = reason}, 1, window};
  }
  if (to_peer) return {by_peer_call, calls};
  if (shape.rows.extent == 1) return {facts.explain_rule(what.run_bytes), calls};
  return {{.api = api::memcpy_async, .reason = "a view takes 2D or 3D copies"}, calls};
}

void plan_windows(plan& out, located_view job, std::size_t window, const call_facts& facts) {
  const bool up = on_host(job.src.kind);
  const side host = up ? side::src : side::dst;
  job.what.arrange(host);
  // As large as fits. It is found by trying, since gaps and repeats make a range larger or smaller.
  std::size_t part_bytes = job.what.nbytes();
  while (partition{job.what, part_bytes}.part(0).bounds(host).nbytes > window) {
    part_bytes = divide_up(part_bytes, 2);
  }
  const partition parts{job.what, part_bytes};
  for (std::size_t i = 0; i < parts.count(); ++i) {
    const layout part = parts.part(i);
    out.through_scratch(host, (up ? job.src : job.dst).in, part.bounds(host), facts.device,
                        [&](const memory_facts& image) {
                          plan_view_kernel(out, {part, up ? job.dst : image, up ? image : job.src},
                                           facts);
                        });
  }
}

/// A staged chunk may be contiguous, whatever was chosen for the whole.
void plan_on_device(plan& out, const located_view& job, const device_route& how,
                    const call_facts& facts) {
  const auto& [what, dst, src] = job;
  const bool to_peer = needs_peer_call(dst, src, facts.stream.capturing);
  if (what.contiguous() && !to_peer) {
    out.steps.emplace_back(copy_step{{what.dst, what.src, what.run_bytes}, {dst.in, src.in}});
  } else if (how.window > 0) {
    plan_windows(out, job, how.window, facts);
  } else if (how.summary.api == api::kernel && kernel_serves(what, dst, src, facts.device)) {
    plan_view_kernel(out, job, facts);
  } else {
    out.steps.push_back(boxes_step{&out.keep(job)});
  }
}

/// With one side replaced by a staging block.
located_view with_block(const layout& what, const located_view& job, side staged) {
  return {what.packed(staged), staged == side::dst ? staging_memory : job.dst,
          staged == side::src ? staging_memory : job.src};
}

/// Puts the axes in the order to stage them in, and chooses the route between the blocks and the
/// device. A contiguous one is judged by its first chunk.
device_route choose_staged_route(located_view& job, side staged, const call_facts& facts) {
  layout& what = job.what;
  const std::size_t nbytes = what.nbytes();
  // The GPU rearranges short runs far faster than the host, which then only copies a range.
  const bool on_gpu =
      !what.contiguous() && nbytes >= 128 * kib && what.run_bytes <= 16 &&
      what.bounds(staged).nbytes == nbytes && facts.kernel != kernel_use::never &&
      facts.has_scratch && !facts.stream.capturing &&
      facts.kernels.why_not(load_when::idle) == nullptr &&
      kernel_serves(what, staging_memory, staged == side::src ? job.dst : job.src, facts.device);
  what.arrange(on_gpu ? staged : other(staged));
  const std::size_t chunk_bytes = facts.chunk_bytes_for(nbytes, staged);
  located_view device_side = with_block(what, job, staged);
  if (device_side.what.contiguous() && nbytes > chunk_bytes) {
    device_side.what.run_bytes = partition{what, chunk_bytes}.part(0).nbytes();
  }
  return choose_device_route(device_side, facts);
}

void plan_staged(plan& out, const located_view& job, side staged, const device_route& how,
                 const call_facts& facts) {
  const partition parts{job.what, facts.chunk_bytes_for(job.what.nbytes(), staged)};
  auto& chunks = out.stage(staged, job.what.nbytes());
  chunks.reserve(parts.count());
  for (std::size_t i = 0; i < parts.count(); ++i) {
    const layout part = parts.part(i);
    out.add_chunk(chunks, part.packed(other(staged)), part.nbytes(),
                  [&] { plan_on_device(out, with_block(part, job, staged), how, facts); });
  }
}

/// The caller copies a short range into one block, with no pipeline.
void plan_short_upload(plan& out, const located_view& job, const call_facts& facts) {
  const std::size_t nbytes = job.what.run_bytes;
  out.steps.emplace_back(load_step{slot::staging, {job.what.src, nbytes}});
  out.steps.emplace_back(copy_step{{job.what.dst, nullptr, nbytes}, {job.dst.in, slot::staging}});
  out.summary.staged = true;
  out.describe(facts.explain_rule(nbytes));
}

}  // namespace

void plan_view(plan& out, located_view& job, const call_facts& facts, std::size_t most_calls,
               const operand_names& names) {
  const bool capturing = facts.stream.capturing;
  const read_mode read = read_mode_for(job.src, facts.read);
  staging chosen = choose_staging(job.dst.kind, job.src.kind, read, capturing);
  bool waits = chosen == staging::in && read == read_mode::stream;
  if (capturing) refuse_partly_pinned(chosen, job.dst, job.src, names);
  if (chosen == staging::host_only) {
    out.copy_on_host(job.what, job.what.nbytes());
    return;
  }

  device_route how;
  if (chosen == staging::none) {
    job.what.arrange(side::dst);
    how = choose_device_route(job, facts);
    if (how.calls > most_calls && !capturing && (on_host(job.src.kind) || on_host(job.dst.kind))) {
      // The host can pack any view. Waiting for the stream first keeps the order.
      chosen = on_host(job.src.kind) ? staging::in : staging::out;
      waits = true;
    }
  }
  if (waits) out.steps.push_back(wait_step{});
  if (chosen == staging::in && job.what.contiguous() &&
      job.what.run_bytes <= std::min({facts.inline_bytes, facts.chunk_bytes, 256 * kib})) {
    plan_short_upload(out, job, facts);
    return;
  }
  const side staged = chosen == staging::out ? side::dst : side::src;
  if (chosen != staging::none) how = choose_staged_route(job, staged, facts);
  if (how.calls > most_calls) {
    refuse("the layout of ", names.dst, " and ", names.src, " would take ", how.calls,
           " driver calls, and the copy kernel cannot serve it here; make the views contiguous",
           capturing ? ", or pin the host view" : ", or call warm_up() earlier");
  }
  out.describe(how.summary);
  if (chosen == staging::none) {
    plan_on_device(out, job, how, facts);
  } else {
    plan_staged(out, job, staged, how, facts);
  }
}

bool keeps_view_whole(const located_view& job, const call_facts& facts) noexcept {
  constexpr std::size_t runs_worth_a_call = 64;
  if (facts.kernel == kernel_use::always ||
      job.what.nbytes() / job.what.run_bytes <= runs_worth_a_call) {
    return false;
  }
  // Unless the kernel takes the view, pieces at least share their driver calls.
  const auto packed_away = [&](side staged, const memory_facts& memory) {
    return memory.kind == memory_kind::pageable && !facts.stream.capturing &&
           job.what.packed(staged).contiguous();
  };
  return packed_away(side::src, job.src) || packed_away(side::dst, job.dst) ||
         (facts.kernel == kernel_use::automatic &&
          facts.kernels.why_not(load_when::needed) == nullptr);
}

}  // namespace streamcopy::detail
