#include "kernels/launch.hpp"
#include "ops/execute.hpp"

#include <streamcopy/memory.hpp>

#include <ranges>

namespace streamcopy::detail {
namespace {

/// Adds a group to the arguments. `scratch` is the side that lies there, if one does.
kernels::rows_arguments with_group(kernels::rows_arguments rows, const layer_group& group,
                                   guard& call, std::optional<side> scratch = {}) {
  const auto table = allocate_pinned(group.layers.size() * sizeof(kernels::layer_start));
  call.attach(table);
  const auto origin = [&](const layer_pair& each, side which) {
    return each.origin(which) + (which == scratch ? 0 : each.memory(which).device_offset);
  };
  auto* next = reinterpret_cast<kernels::layer_start*>(table.get());
  for (const layer_pair& each : group.layers) {
    *next++ = {origin(each, side::dst), origin(each, side::src)};
  }
  rows.dst.data = rows.src.data = 0;
  rows.dst.pitch_bytes = group.rows.dst_stride;
  rows.src.pitch_bytes = group.rows.src_stride;
  rows.run_bytes = group.row.run_bytes;
  rows.layers = group.layers.size();
  rows.layer_table = address_of(table.get());
  for (const auto& [extent, dst_stride, src_stride] : std::views::reverse(group.row.axes)) {
    rows.axes[rows.axis_count++] = {extent, dst_stride, src_stride};
    rows.runs *= extent;
  }
  return rows;
}

std::uintptr_t skew_of(const layer_group& group) {
  std::uintptr_t skew = 0;
  for (const layer_pair& each : group.layers) skew |= address_of(each.dst) ^ address_of(each.src);
  for (const axis& each : group.row.axes) {
    skew |= static_cast<std::uintptr_t>(each.dst_stride | each.src_stride);
  }
  return skew;
}

void bounce_layers(const execution& with, const indexed_rows& job, const layered_bounce& plan,
                   const kernels::rows_arguments& indices) {
  const bool down = plan.host == side::dst;
  const layer_group& group = job.groups.front();
  const std::span<const std::uint64_t> host_rows = (down ? job.dst : job.src).numbers;
  const auto pitch =
      static_cast<std::uintptr_t>(down ? group.rows.dst_stride : group.rows.src_stride);
  kernels::rows_arguments rows = with_group(indices, plan.in_scratch, with.call, plan.host);
  kernels::row_side& image = down ? rows.dst : rows.src;
  image.index = 0;
  image.rows = job.count;
  const memory_facts scratch = own_device_memory(with.facts.device);
  // A plane's pieces are merged, and those of two planes, which may be two allocations, are not.
  const std::array host{own_pinned_memory, own_pinned_memory};
  const bool batches = with.facts.route_for(1) != route::plain;
  for (rows.first = 0; rows.first < job.count; rows.first += rows.count) {
    rows.count = std::min<std::size_t>(plan.rows_a_window, job.count - rows.first);
    image.data = address_of(with.scratch.data()) - (rows.first * plan.stretch_bytes);
    if (down) launch_rows(rows, traffic::device, with.stream());
    direct_batch copies{with.facts.device};
    for (std::size_t plane = 0; plane < plan.stretches.size(); ++plane) {
      std::byte* near = with.scratch.data() + (plane * plan.plane_bytes());
      for (std::size_t i = rows.first; i < rows.first + rows.count;
           ++i, near += plan.stretch_bytes) {
        auto* far = reinterpret_cast<std::byte*>(plan.stretches[plane] +
                                                 ((host_rows.empty() ? i : host_rows[i]) * pitch));
        copies.add(
            down ? located_piece{{far, near, plan.stretch_bytes}, &host[plane % 2], &scratch}
                 : located_piece{{near, far, plan.stretch_bytes}, &scratch, &host[plane % 2]});
      }
    }
    execute(with, copies, batches ? api::memcpy_batch_async : api::memcpy_async);
    if (!down) launch_rows(rows, traffic::device, with.stream());
  }
}

}  // namespace

void execute_layers(const execution& with, const indexed_rows& job,
                    const std::optional<layered_bounce>& bounce,
                    const kernels::rows_arguments& indices) {
  if (bounce) {
    bounce_layers(with, job, *bounce, indices);
    return;
  }
  for (const layer_group& group : job.groups) {
    const batch_shape shape = shape_of({&group, 1}, 1, with.facts.device);
    launch_rows(with_group(indices, group, with.call),
                traffic_between(shape.to_host, shape.from_host), with.stream(), skew_of(group));
  }
}

}  // namespace streamcopy::detail
