#include "plan/rows.hpp"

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

/// Where the host's stretches go in scratch memory. The image has a plane for each stretch of a
/// row, and in it that stretch of each row of a window.
struct image {
  std::size_t stretch_bytes;
  std::size_t rows_a_window;
  std::vector<std::uintptr_t> stretches;  ///< Where those of row 0 are on the host.
  layer_group in_scratch;                 ///< With the image, at offset 0, for its host side.

  [[nodiscard]] std::size_t plane_bytes() const noexcept { return rows_a_window * stretch_bytes; }
};

/// Nothing if the stretches are too short for the copy engines.
std::optional<image> lay_out_image(const layer_group& group, side host,
                                   const row_selection& on_host, const memory_facts& scratch) {
  const bool down = host == side::dst;
  const std::size_t count = on_host.count;
  const std::size_t row_bytes = group.layers.size() * group.row.nbytes();
  // The layers are one more axis. Those axes that fill a stretch keep their strides in the image.
  const auto stride = down ? &axis::dst_stride : &axis::src_stride;
  const std::ptrdiff_t between_layers = layer_stride(group, host);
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
  image made{stretch_bytes, std::min(count, window_bytes / row_bytes), {}, group};
  const std::size_t copies_a_plane =
      std::max(count_neighbourhoods(on_host.numbers, count,
                                    std::cmp_equal(group.rows.*stride, stretch_bytes)),
               divide_up(count, made.rows_a_window));
  if (count * stretch_bytes / copies_a_plane < least_copy_bytes) return {};

  std::vector<axis> outside;
  std::size_t planes = 1;
  for (std::size_t i = axes.size(); i-- > 0;) {
    if (inside[i]) continue;
    if (i > 0) outside.insert(outside.begin(), {axes[i].extent, axes[i].*stride, 0});
    axes[i].*stride = static_cast<std::ptrdiff_t>(planes * made.plane_bytes());
    planes *= axes[i].extent;
  }
  for (const layer_pair& each :
       std::span{group.layers}.first(inside[0] ? 1 : group.layers.size())) {
    auto note = [&](std::byte* at, const std::byte*) { made.stretches.push_back(address_of(at)); };
    for_each_point(reinterpret_cast<std::byte*>(each.origin(host)), each.src, outside, note);
  }
  made.in_scratch.row.axes.assign(axes.begin() + 1, axes.end());
  made.in_scratch.rows.*stride = static_cast<std::ptrdiff_t>(stretch_bytes);
  for (std::size_t i = 0; i < group.layers.size(); ++i) {
    auto* origin = reinterpret_cast<std::byte*>(i * static_cast<std::size_t>(axes[0].*stride));
    layer_pair& each = made.in_scratch.layers[i];
    if (down) {
      each.dst = origin;
      each.dst_memory = &scratch;
    } else {
      each.src = origin;
      each.src_memory = &scratch;
    }
  }
  return made;
}

/// The ranges of a window, for `through_scratch`. Those of two planes may be in two allocations,
/// so only a plane's own are joined.
std::vector<piece> ranges_of(const image& laid_out, const row_selection& on_host,
                             std::ptrdiff_t pitch, std::size_t first, std::size_t count) {
  std::vector<piece> ranges;
  for (std::size_t plane = 0; plane < laid_out.stretches.size(); ++plane) {
    for (std::size_t i = 0; i < count; ++i) {
      const std::uintptr_t far =
          laid_out.stretches[plane] + (on_host.row(first + i) * static_cast<std::uintptr_t>(pitch));
      if (i > 0 && address_of(ranges.back().src) + ranges.back().nbytes == far) {
        ranges.back().nbytes += laid_out.stretch_bytes;
      } else {
        ranges.push_back(
            {at_offset((plane * laid_out.plane_bytes()) + (i * laid_out.stretch_bytes)),
             at_offset(far), laid_out.stretch_bytes});
      }
    }
  }
  return ranges;
}

}  // namespace

bool plan_layers_through_scratch(plan& out, const row_geometry& rows, const row_selection& dst,
                                 const row_selection& src, row_launch indices,
                                 const call_facts& facts) {
  const std::size_t row_bytes = rows.one_row.total_bytes;
  // A graph would keep the scratch memory for good.
  if (rows.plain || rows.groups.size() != 1 || !facts.has_scratch || facts.stream.capturing ||
      dst.count * row_bytes < 4 * mib || row_bytes > window_bytes) {
    return false;
  }
  const layer_group& group = rows.groups.front();
  const auto host = host_side_of(group, facts.device);
  const bool down = host == side::dst;
  const row_selection& on_host = down ? dst : src;
  // A download has to leave alone the row of a device index that is out of range.
  if (!host || on_host.on_device || (down && src.on_device)) return false;
  const memory_facts scratch = scratch_memory(facts.device);
  const auto laid_out = lay_out_image(group, *host, on_host, scratch);
  if (!laid_out) return false;

  row_geometry moved{{laid_out->in_scratch}};
  moved.summarise(facts.device);
  const auto& layers = out.keep(std::move(moved.for_kernel.front()));
  row_launch::load(out, layers);
  kernel_rows& in_image = down ? indices.dst : indices.src;
  in_image = kernel_rows_of({dst.count, dst.count});
  for (indices.first = 0; indices.first < dst.count; indices.first += indices.count) {
    indices.count = std::min(laid_out->rows_a_window, dst.count - indices.first);
    in_image.side.data = out.window_offset() - (indices.first * laid_out->stretch_bytes);
    out.through_scratch(
        *host, slot::none,
        ranges_of(*laid_out, on_host, down ? group.rows.dst_stride : group.rows.src_stride,
                  indices.first, indices.count),
        [&] { indices.add_to(out, laid_out->in_scratch, layers, facts); });
  }
  out.describe(
      {.api = api::kernel,
       .reason = "a kernel rearranges the rows on the device, and long ranges cross the link"});
  return true;
}

}  // namespace streamcopy::detail
