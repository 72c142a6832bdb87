#include "plan/layers.hpp"

#include "kernels/rows.hpp"

#include <ranges>

namespace streamcopy::detail {
namespace {

/// The side that is pinned in all layers, while the other is on this device.
std::optional<side> host_side_of(const layer_group& group, int device) {
  for (const side host : {side::dst, side::src}) {
    const auto crosses = [&](const layer_pair& each) {
      const memory_facts& far = each.memory(other(host));
      return each.memory(host).kind == memory_kind::pinned && far.kind == memory_kind::device &&
             far.device == device;
    };
    if (std::ranges::all_of(group.layers, crosses)) return host;
  }
  return {};
}

/// Zero unless the layers follow each other at equal steps in one allocation.
std::ptrdiff_t layer_stride(const layer_group& group, side which) {
  const std::vector<layer_pair>& all = group.layers;
  const std::uintptr_t step = all.size() > 1 ? all[1].origin(which) - all[0].origin(which) : 0;
  for (std::size_t i = 1; i < all.size(); ++i) {
    if (all[i].origin(which) - all[i - 1].origin(which) != step ||
        all[i].memory(which).begin != all[0].memory(which).begin) {
      return 0;
    }
  }
  return static_cast<std::ptrdiff_t>(step);
}

std::size_t count_neighbourhoods(std::span<const std::uint64_t> rows, std::size_t count,
                                 bool touch) {
  if (!touch) return count;
  std::size_t found = 1;
  for (std::size_t i = 1; i < rows.size(); ++i) found += rows[i] != rows[i - 1] + 1 ? 1 : 0;
  return found;
}

}  // namespace

std::optional<layered_bounce> plan_bounce(const indexed_rows& job, const call_facts& facts) {
  // A graph would keep the scratch memory for good.
  if (job.groups.size() != 1 || !facts.has_scratch || facts.stream.capturing) return {};
  const layer_group& group = job.groups.front();
  const auto host = host_side_of(group, facts.device);
  const std::size_t row_bytes = group.layers.size() * group.row.nbytes();
  if (!host || job.count * row_bytes < 4 * mib || row_bytes > window_bytes) return {};
  const bool down = *host == side::dst;
  const indexed_rows::operand& on_host = down ? job.dst : job.src;
  // A download has to leave alone the row of a device index that is out of range.
  if (on_host.device_index || (down && job.src.device_index)) return {};

  // The layers are one more axis. Those axes that fill a stretch keep their strides in the image.
  const auto stride = down ? &axis::dst_stride : &axis::src_stride;
  const std::ptrdiff_t between_layers = layer_stride(group, *host);
  std::vector<axis> axes{{group.layers.size(), between_layers, between_layers}};
  axes.insert(axes.end(), group.row.axes.begin(), group.row.axes.end());
  std::vector<bool> inside(axes.size());
  std::size_t stretch_bytes = group.row.run_bytes;
  for (auto next = axes.begin(); next != axes.end();) {
    const bool extends =
        !inside[next - axes.begin()] && std::cmp_equal((*next).*stride, stretch_bytes);
    if (extends) {
      inside[next - axes.begin()] = true;
      stretch_bytes *= next->extent;
    }
    next = extends ? axes.begin() : next + 1;
  }

  // A copy engine takes longer to start a read than a write.
  const std::size_t least_copy_bytes = down ? 64 * kib : 256 * kib;
  layered_bounce plan{
      *host, stretch_bytes, std::min(job.count, window_bytes / row_bytes), {}, group};
  const std::size_t copies_a_plane =
      std::max(count_neighbourhoods(on_host.numbers, job.count,
                                    std::cmp_equal(group.rows.*stride, stretch_bytes)),
               divide_up(job.count, plan.rows_a_window));
  if (job.count * stretch_bytes / copies_a_plane < least_copy_bytes) return {};

  std::vector<axis> outside;
  std::size_t planes = 1;
  for (std::size_t i = axes.size(); i-- > 0;) {
    if (inside[i]) continue;
    if (i > 0) outside.insert(outside.begin(), {axes[i].extent, axes[i].*stride, 0});
    axes[i].*stride = static_cast<std::ptrdiff_t>(planes * plan.plane_bytes());
    planes *= axes[i].extent;
  }
  for (const layer_pair& each :
       std::span{group.layers}.first(inside[0] ? 1 : group.layers.size())) {
    auto note = [&](std::byte* at, const std::byte*) { plan.stretches.push_back(address_of(at)); };
    for_each_point(reinterpret_cast<std::byte*>(each.origin(*host)), each.src, outside, note);
  }
  plan.in_scratch.row.axes.assign(axes.begin() + 1, axes.end());
  plan.in_scratch.rows.*stride = static_cast<std::ptrdiff_t>(stretch_bytes);
  for (std::size_t i = 0; i < group.layers.size(); ++i) {
    auto* origin = reinterpret_cast<std::byte*>(i * static_cast<std::size_t>(axes[0].*stride));
    layer_pair& each = plan.in_scratch.layers[i];
    if (down) {
      each.dst = origin;
    } else {
      each.src = origin;
    }
  }
  return plan;
}

batch_shape shape_of(std::span<const layer_group> groups, std::size_t count, int device) noexcept {
  batch_shape shape;
  for (const layer_group& group : groups) {
    shape.count += count * group.runs_a_row();
    shape.total_bytes += count * group.runs_a_row() * group.row.run_bytes;
    shape.first_bytes = groups.front().row.run_bytes;
    shape.reachable =
        shape.reachable && group.row.axes.size() <= kernels::rows_arguments::most_axes;
    for (const layer_pair& each : group.layers) {
      shape.add_memory(*each.dst_memory, *each.src_memory, device);
    }
  }
  return shape;
}

}  // namespace streamcopy::detail
