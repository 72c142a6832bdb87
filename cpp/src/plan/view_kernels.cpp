#include "plan/views.hpp"

#include <algorithm>
#include <cstdlib>
#include <ranges>

namespace streamcopy::detail {
namespace {

/// Nothing unless one side has packed pixels of a few small channels, and the other has planes.
std::optional<kernels::planes_arguments> as_planes(const kernels::strided_arguments& view) {
  const kernels::i64 unit = view.unit_bytes;
  kernels::planes_arguments planes{view};
  const std::span axes{planes.axes, planes.axis_count};
  const auto densest = std::ranges::find(axes, unit, &kernels::view_axis::src_stride);
  if (unit > 4 || axes[0].dst_stride != unit || densest == axes.begin() || densest == axes.end()) {
    return {};
  }
  std::swap(axes[1], *densest);
  planes.to_planes = axes[1].extent < axes[0].extent;
  const kernels::view_axis pixels = axes[planes.to_planes ? 0 : 1];
  const kernels::view_axis channels = axes[planes.to_planes ? 1 : 0];
  const kernels::i64 pixel_stride = planes.to_planes ? pixels.src_stride : pixels.dst_stride;
  if (channels.extent < 2 || channels.extent > 4) return {};
  planes.channels = channels.extent;
  if (pixel_stride != planes.channels * unit) return {};
  planes.plane_stride = planes.to_planes ? channels.dst_stride : channels.src_stride;
  const kernels::i64 pixels_a_point = 16 / unit;
  axes[0] = {pixels.extent / pixels_a_point, pixels.dst_stride * pixels_a_point,
             pixels.src_stride * pixels_a_point};
  std::shift_left(axes.begin() + 1, axes.end(), 1);
  planes.points /= channels.extent * pixels_a_point;
  kernels::u64 bits =
      view.origin.dst | view.origin.src | planes.plane_stride | (pixels.extent * unit);
  for (const auto& each : axes.first(--planes.axis_count))
    bits |= each.dst_stride | each.src_stride;
  return bits % 16 == 0 ? std::optional{planes} : std::nullopt;
}

/// Nothing unless the two sides are densest along different axes.
std::optional<kernels::tiled_arguments> as_tiles(const kernels::strided_arguments& view) {
  using kernels::tiled_arguments;
  tiled_arguments tiled{view};
  const std::span axes{tiled.axes, tiled.axis_count};
  const auto densest = std::ranges::min_element(axes, {}, [](const kernels::view_axis& each) {
    return static_cast<std::size_t>(std::abs(each.src_stride)) - 1;  // A broadcast comes last.
  });
  if (densest == axes.begin()) return {};
  std::swap(axes[1], *densest);
  const unsigned most_passes = tiled_arguments::passes(view.unit_bytes);
  const unsigned room = most_passes * kernels::block_size;
  const auto fit = [&](std::size_t axis, unsigned most) {
    const unsigned step = most > kernels::block_size ? kernels::block_size : kernels::warp_size;
    tiled.tile[axis] =
        std::min<kernels::u64>(axes[axis].extent, most < step ? most : most / step * step);
  };
  const auto walks_in_time = [&](std::size_t axis) {
    const unsigned lanes = std::min(tiled.tile[axis], kernels::block_size);
    const auto& [_, lines, turns] =
        tiled.walks[axis] = {lanes, kernels::block_size / lanes,
                             static_cast<unsigned>(divide_up(tiled.tile[axis], lanes))};
    return turns * divide_up(tiled.tile[1 - axis], lines) <= most_passes;
  };
  fit(1, room >= 4096 ? 64 : 32);
  fit(0, room / tiled.tile[1]);
  fit(1, room / tiled.tile[0]);
  while (!walks_in_time(0) || !walks_in_time(1)) {  // Idle threads can cost a pass too many.
    const std::size_t longer = tiled.tile[0] > tiled.tile[1] ? 0 : 1;
    fit(longer, tiled.tile[longer] - 1);
  }
  const std::size_t down = divide_up(axes[0].extent, tiled.tile[0]);
  const std::size_t across = divide_up(axes[1].extent, tiled.tile[1]);
  tiled.points = view.points / axes[0].extent / axes[1].extent * down * across;
  if (tiled.tile[0] * tiled.tile[1] < room / 8 || tiled.points > UINT32_MAX) return {};
  tiled.tiles[0] = down;
  tiled.tiles[1] = across;
  return tiled;
}

}  // namespace

void plan_view_kernel(plan& out, located_view job, const call_facts& facts) {
  auto& [what, dst, src] = job;
  what.arrange(side::dst);
  kernels::strided_arguments view{.origin = {address_of(what.dst) + dst.device_offset,
                                             address_of(what.src) + src.device_offset}};
  kernels::u64 bits = view.origin.dst | view.origin.src | what.run_bytes | 16U;
  for (const auto& each : what.axes) {
    bits |= static_cast<kernels::u64>(each.dst_stride | each.src_stride);
  }
  const auto unit = static_cast<unsigned>(bits & (0 - bits));
  const auto add = [&](const axis& along) {
    view.axes[view.axis_count++] = {along.extent, along.dst_stride, along.src_stride};
  };
  if (what.run_bytes > unit || what.contiguous()) add({what.run_bytes / unit, unit, unit});
  std::ranges::for_each(std::views::reverse(what.axes), add);
  view.unit_bytes = unit;
  view.points = what.nbytes() / unit;
  const traffic kind = traffic_between(on_host(dst.kind), on_host(src.kind));
  const std::size_t a_warp = std::size_t{unit} * kernels::warp_size;
  const auto launch = [&](const auto& arguments, std::size_t blocks) {
    const auto mark = out.launch(arguments, blocks);
    mark(arguments.origin.dst, job.dst.in);
    mark(arguments.origin.src, job.src.in);
  };
  if (const auto planes = kind == traffic::device ? as_planes(view) : std::nullopt) {
    launch(*planes, facts.blocks_for(planes->points, kind));
  } else if (const auto tiled = as_tiles(view)) {
    launch(*tiled, facts.blocks_for(tiled->points * kernels::block_size, kind, a_warp));
  } else {
    for (unsigned i = 0; i + 1 < view.axis_count && view.points <= UINT32_MAX; ++i) {
      view.reciprocals[i] = (UINT64_MAX / view.axes[i].extent) + 1;
      if (view.reciprocals[i] == 0) view.reciprocals[0] = 0;  // An extent of one has none.
    }
    launch(view, facts.blocks_for(view.points, kind, a_warp * view.units_a_thread));
  }
}

}  // namespace streamcopy::detail
