#include "plan/casts.hpp"

#include "plan/request.hpp"
#include "support/waiting.hpp"

#include <ranges>

namespace streamcopy::detail {
namespace {

constexpr std::size_t size_of(cast_type type) noexcept {
  return std::array<std::size_t, 6>{1, 1, 2, 2, 4, 8}[static_cast<std::size_t>(type)];
}

view as_points(view operand, const operand_name& name) {
  const std::size_t size = size_of(operand.cast_as);
  if (operand.cast_as == cast_type::none) {
    refuse(name, " has no cast_as, but the other side has; set it on both, or on neither");
  }
  if (operand.run_bytes % size != 0) {
    refuse(name, " has runs of ", operand.run_bytes, " bytes, but elements of ", size,
           "; pass whole elements");
  }
  operand.dimensions.push_back({operand.run_bytes / size, static_cast<std::ptrdiff_t>(size)});
  operand.run_bytes = 1;
  return operand;
}

std::size_t element_bytes(const cast_job& job, side which) noexcept {
  return size_of(which == side::dst ? job.dst_type : job.src_type);
}

/// Whether one side's address and its strides from `first_axis` outwards are multiples of `nbytes`.
bool is_aligned(const layout& points, side which, std::size_t nbytes, std::size_t first_axis = 0) {
  std::uintptr_t bits = which == side::dst ? address_of(points.dst) : address_of(points.src);
  for (const axis& each : std::span{points.axes}.first(points.axes.size() - first_axis)) {
    bits |= static_cast<std::uintptr_t>(which == side::dst ? each.dst_stride : each.src_stride);
  }
  return bits % nbytes == 0;
}

bool needs_image(const cast_job& job, side which, int device) {
  const memory_facts& memory = which == side::dst ? job.dst : job.src;
  return memory.kind != memory_kind::device || !memory.reachable_from(device) ||
         job.points.axes.size() > kernels::most_axes ||
         !is_aligned(job.points, which, element_bytes(job, which));
}

/// Moves one side to an image in scratch memory, which has its elements in order.
void move_to_image(cast_job& job, side which, std::size_t offset, int device) {
  auto stride = static_cast<std::ptrdiff_t>(element_bytes(job, which));
  for (axis& each : std::views::reverse(job.points.axes)) {
    (which == side::dst ? each.dst_stride : each.src_stride) =
        std::exchange(stride, stride * static_cast<std::ptrdiff_t>(each.extent));
  }
  if (which == side::dst) job.points.dst = at_offset(offset);
  if (which == side::src) job.points.src = at_offset(offset);
  (which == side::dst ? job.dst : job.src) = scratch_memory(device);
}

void plan_cast_kernel(plan& out, cast_job job, const call_facts& facts) {
  layout& points = job.points;
  points.arrange(side::dst);
  const auto is_dense = [&](side which, std::ptrdiff_t stride) {
    const std::size_t size = element_bytes(job, which);
    return std::cmp_equal(stride, size) &&
           is_aligned(points, which, std::min<std::size_t>(4 * size, 16), 1);
  };
  axis* inner = points.contiguous() ? nullptr : &points.axes.back();
  const bool by_fours = inner != nullptr && inner->extent % 4 == 0 &&
                        is_dense(side::dst, inner->dst_stride) &&
                        is_dense(side::src, inner->src_stride);
  if (by_fours) *inner = {inner->extent / 4, 4 * inner->dst_stride, 4 * inner->src_stride};
  kernels::cast_arguments cast{
      {.origin = {address_of(points.dst), address_of(points.src)}, .points = points.nbytes()},
      static_cast<kernels::cast_number>(job.dst_type),
      static_cast<kernels::cast_number>(job.src_type),
      by_fours};
  for (const axis& each : std::views::reverse(points.axes)) {
    cast.axes[cast.axis_count++] = {each.extent, each.dst_stride, each.src_stride};
  }
  const auto mark = out.launch(cast, facts.blocks_for(cast.points, traffic::device));
  mark(cast.origin.dst, job.dst.in);
  mark(cast.origin.src, job.src.in);
}

/// The parts whose images are in scratch memory together. Their sources share one staging step.
class cast_window {
 public:
  cast_window(plan& out, const call_facts& facts)
      : out_{out},
        facts_{facts},
        scratch_{scratch_memory(facts.device)},
        room_{facts.has_scratch ? window_bytes : 4 * mib} {
    facts_.has_scratch = false;  // The images have it all.
  }

  void add(const cast_job& job) {
    const bool dst_image = needs_image(job, side::dst, facts_.device);
    const bool src_image = needs_image(job, side::src, facts_.device);
    const std::size_t dst_bytes = dst_image ? element_bytes(job, side::dst) : 0;
    const std::size_t src_bytes = src_image ? element_bytes(job, side::src) : 0;
    cast_job part = job;
    part.points.arrange(src_image ? side::src : side::dst);
    // Parts of a quarter leave no window much emptier than that.
    const std::size_t most_points = dst_image || src_image
                                        ? std::bit_floor(room_ / 4 / (dst_bytes + src_bytes))
                                        : part.points.nbytes();
    const partition parts{part.points, most_points};
    for (std::size_t i = 0; i < parts.count(); ++i, loop_.step()) {
      part.points = parts.part(i);
      const std::size_t count = part.points.nbytes();
      if (used_ + round_up(count * dst_bytes, 256) + (count * src_bytes) > room_) flush();
      cast_job& on_device = casts_.emplace_back(part);
      if (src_image) add_image(on_device, job, part.bytes_of(side::src), side::src);
      if (dst_image) add_image(on_device, job, part.bytes_of(side::dst), side::dst);
    }
  }

  void flush() {
    copy_images(side::src);
    for (cast_job& each : casts_) plan_cast_kernel(out_, std::move(each), facts_);
    copy_images(side::dst);
    out_.scratch_bytes = std::max(out_.scratch_bytes, out_.window_offset() + used_);
    out_.ends_drained = false;
    casts_.clear();
    images_.clear();
    used_ = 0;
  }

 private:
  struct image {
    const cast_job* of;
    side which;
    layout bytes;
  };

  void add_image(cast_job& on_device, const cast_job& whole, layout bytes, side which) {
    const std::size_t offset =
        out_.window_offset() + std::exchange(used_, used_ + round_up(bytes.nbytes(), 256));
    if (which == side::dst) bytes.src = at_offset(offset);
    if (which == side::src) bytes.dst = at_offset(offset);
    images_.push_back({&whole, which, std::move(bytes)});
    move_to_image(on_device, which, offset, facts_.device);
  }

  void copy_images(side which) {
    request asked{facts_, images_.size(), which == side::src};
    for (const auto& [job, its_side, bytes] : images_) {
      if (its_side != which) continue;
      const memory_facts& to = which == side::dst ? job->dst : scratch_;
      const memory_facts& from = which == side::src ? job->src : scratch_;
      if (bytes.contiguous()) {
        asked.add({{bytes.dst, bytes.src, bytes.run_bytes}, &to, &from}, job->names);
      } else {
        asked.add(located_view{bytes, to, from}, job->names);
      }
    }
    std::move(asked).move_into(out_);
  }

  plan& out_;
  call_facts facts_;
  memory_facts scratch_;
  std::size_t room_;
  std::size_t used_{};
  std::vector<cast_job> casts_;
  std::vector<image> images_;
  long_loop loop_;
};

}  // namespace

cast_job::cast_job(const view& to, const view& from, const operand_names& given_names)
    : dst_type{to.cast_as}, src_type{from.cast_as}, names{given_names} {
  const view dst_points = as_points(to, names.dst);
  const view src_points = as_points(from, names.src);
  if (dst_type == cast_type::uint8) {
    refuse(names.dst, " is uint8, which nothing converts to; pass a floating-point one");
  }
  if (dst_points.nbytes() != src_points.nbytes()) {
    refuse(names.src, " has ", src_points.nbytes(), " elements but ", names.dst, " has ",
           dst_points.nbytes(), "; slice one to match");
  }
  points = pair_up(dst_points, src_points);
  if (points.run_bytes > 1) refuse(names.dst, " overlaps itself; give each element its own memory");
}

layout cast_job::bytes_of(side which) const {
  layout bytes = points;
  bytes.run_bytes = element_bytes(*this, which);
  return bytes.packed(other(which));
}

void plan_casts(plan& out, std::span<const cast_job> jobs, const call_facts& facts) {
  out.describe({.api = api::kernel, .reason = "a kernel converts the elements"});
  std::size_t nbytes = out.nbytes;
  cast_window window{out, facts};
  for (const cast_job& each : jobs) {
    nbytes += each.points.nbytes() * element_bytes(each, side::dst);
    window.add(each);
  }
  window.flush();
  out.nbytes = nbytes;
}

}  // namespace streamcopy::detail
