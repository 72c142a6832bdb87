#include "driver/copies.hpp"
#include "layout/boxes.hpp"
#include "ops/execute.hpp"
#include "ops/view_kernels.hpp"
#include "staging/host_copy.hpp"
#include "staging/pipeline.hpp"
#include "support/waiting.hpp"

#include <cstring>

namespace streamcopy::detail {
namespace {

void queue_range(const execution& with, const piece& what, const memory_facts& dst,
                 const memory_facts& src) {
  if (needs_peer_call(dst, src, with.stream().capturing())) {
    submit_to_peer(what, dst.device, src.device, with.stream().handle());
  } else {
    submit(what, with.facts.route_for(what.nbytes), with.stream().handle());
  }
}

void queue_boxes(const execution& with, const layout& what, const memory_facts& to,
                 const memory_facts& from) {
  const boxes shape{what};
  const auto spacing = [&](std::ptrdiff_t slice_stride, std::ptrdiff_t pitch) {
    return box::spacing{static_cast<std::size_t>(pitch),
                        shape.slices.extent > 1 ? static_cast<std::size_t>(slice_stride / pitch)
                                                : shape.rows.extent};
  };
  box next{{},
           shape.rows.extent,
           shape.slices.extent,
           spacing(shape.slices.dst_stride, shape.rows.dst_stride),
           spacing(shape.slices.src_stride, shape.rows.src_stride)};
  interrupt_poll interrupt;
  for_each_point(what, shape.looped, [&](std::byte* dst, const std::byte* src) {
    interrupt();
    next.first = {dst, src, what.run_bytes};
    if (next.rows * next.slices == 1) {
      queue_range(with, next.first, to, from);
    } else if (needs_peer_call(to, from, with.stream().capturing())) {
      submit_box_to_peer(next, to.device, from.device, with.stream().handle());
    } else {
      submit_box(next, to, from, with.stream().handle());
    }
  });
}

/// Crosses the link with plain copies of the host's ranges, and rearranges on the device.
void bounce(const execution& with, layout what, const memory_facts& dst, const memory_facts& src) {
  const side host = on_host(src.kind) ? side::src : side::dst;
  const memory_facts scratch = own_device_memory(with.facts.device);
  what.arrange(host);
  // As large as fits. It is found by trying, since gaps and repeats make a range larger or smaller.
  std::size_t part_bytes = what.nbytes();
  while (partition{what, part_bytes}.part(0).bounds(host).nbytes + 16 > with.scratch.size()) {
    part_bytes = divide_up(part_bytes, 2);
  }
  const partition parts{what, part_bytes};
  interrupt_poll interrupt;
  for (std::size_t i = 0; i < parts.count(); ++i, interrupt()) {
    layout part = parts.part(i);
    const byte_range range = part.bounds(host);
    auto* begin = reinterpret_cast<std::byte*>(range.begin);
    std::byte* window = with.scratch.data() + (range.begin % 16);
    if (host == side::src) {
      queue_range(with, {window, begin, range.nbytes}, scratch, src);
      part.src = window;
      launch_view(std::move(part), dst, scratch, with.stream());
    } else {
      part.dst = window;
      launch_view(std::move(part), scratch, src, with.stream());
      queue_range(with, {begin, window, range.nbytes}, dst, scratch);
    }
  }
}

/// A staged chunk may be contiguous, or in a block that the kernel cannot read, whatever was
/// planned.
void queue_direct(const execution& with, const layout& what, const memory_facts& dst,
                  const memory_facts& src, const view_step& step) {
  if (what.contiguous()) {
    queue_range(with, {what.dst, what.src, what.run_bytes}, dst, src);
  } else if (step.scratch_bytes > 0) {
    bounce(with, what, dst, src);
  } else if (step.summary.api == api::kernel && kernel_serves(what, dst, src, with.facts.device)) {
    launch_view(what, dst, src, with.stream());
  } else {
    queue_boxes(with, what, dst, src);
  }
}

class staged_view final : public staged_work {
 public:
  staged_view(const execution& with, const view_step& step)
      : with_{with}, step_{step}, chunks_{step.job.what, step.chunk_bytes} {}

  [[nodiscard]] std::size_t nbytes() const override { return step_.job.what.nbytes(); }
  [[nodiscard]] std::size_t chunks() const override { return chunks_.count(); }
  [[nodiscard]] std::size_t block_bytes(std::size_t chunk) const override {
    return chunks_.part(chunk).nbytes();
  }

  [[nodiscard]] task_group start_host_side(std::size_t chunk, std::byte* block,
                                           cache_use how) const override {
    return start_host_copy(chunks_.part(chunk).packed(other(step_.staged_side()), block), how);
  }

  void queue_device_side(std::size_t chunk, const staging_block& block) const override {
    const bool up = step_.staged_side() == side::src;
    queue_direct(with_, chunks_.part(chunk).packed(step_.staged_side(), block.data.get()),
                 up ? step_.job.dst : block.facts(), up ? block.facts() : step_.job.src, step_);
  }

 private:
  const execution& with_;
  const view_step& step_;
  partition chunks_;
};

void queue_single_call(const execution& with, const view_step& step) {
  piece what{step.job.what.dst, step.job.what.src, step.job.what.run_bytes};
  if (step.chosen == path::upload) {
    staging_block block = acquire_staging(with.call, what.nbytes);
    what.src = std::memcpy(block.data.get(), what.src, what.nbytes);
    with.call.attach(std::move(block.data));
  }
  submit(what, step.single_call, with.stream().handle());
}

void copy_on_host(const layout& what) {
  interrupt_poll interrupt;
  const partition parts{what, 16 * mib};
  const helpers crew{what.nbytes()};
  for (std::size_t i = 0; i < parts.count(); ++i, interrupt()) {
    crew.rouse();
    start_host_copy(parts.part(i), for_host_copy(what.nbytes())).join();
  }
}

}  // namespace

void execute(const execution& with, const view_step& step) {
  const auto& job = step.job;
  if (step.wait_first || step.chosen == path::host) with.call.drain();
  if (step.single_call != route::none) {
    queue_single_call(with, step);
    return;
  }
  switch (step.chosen) {
    case path::direct: queue_direct(with, job.what, job.dst, job.src, step); break;
    case path::upload: run_upload(with.call, staged_view{with, step}, with.staging()); break;
    case path::download: run_download(with.call, staged_view{with, step}, with.staging()); break;
    case path::host: copy_on_host(job.what); break;
  }
}

}  // namespace streamcopy::detail
