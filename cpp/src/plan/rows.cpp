#include "plan/rows.hpp"

#include "plan/request.hpp"
#include "support/waiting.hpp"

#include <ranges>

namespace streamcopy::detail {
namespace {

constexpr explanation by_row_kernel{.api = api::kernel, .reason = "one launch moves many rows"};

batch_shape shape_of(const row_geometry& rows, std::size_t count) noexcept {
  batch_shape all = rows.one_row;
  all.count *= count;
  all.total_bytes *= count;
  return all;
}

bool is_one_range(const row_selection& side, std::ptrdiff_t pitch, std::size_t row_bytes) {
  return side.numbers.empty() && std::cmp_equal(pitch, row_bytes);
}

/// If not, they may cross the link as one range.
bool has_gaps(const row_selection& side) {
  if (side.numbers.empty()) return false;
  const auto [least, most] = std::ranges::minmax(side.numbers);
  return most - least >= side.count + (side.count / 16);
}

/// How to stage rows with host indices, if they had better be copied as rows than as a piece each.
std::optional<staging> staging_as_rows(const row_geometry& rows, const row_selection& dst,
                                       const row_selection& src, const call_facts& facts) {
  batch_shape shape = shape_of(rows, dst.count);
  if (!rows.plain) {
    const bool served =
        choose_piece_route(shape, facts).api == api::kernel && kernel_takes(rows, dst, src, facts);
    return served ? std::optional{staging::none} : std::nullopt;
  }
  constexpr std::size_t many_rows = 512;
  constexpr std::size_t widest_staged_bytes = 2 * kib;
  const layer_group& group = rows.groups.front();
  if (dst.count < many_rows || rows.groups.size() > 1 || group.row.run_bytes != rows.row_bytes ||
      (dst.numbers.empty() && src.numbers.empty())) {
    return {};
  }
  const memory_facts& to = *group.layers.front().dst_memory;
  const memory_facts& from = *group.layers.front().src_memory;
  const auto here = [&](const memory_facts& each) {
    return each.kind == memory_kind::device && each.device == facts.device;
  };
  const auto pageable = [](const memory_facts& each) {
    return each.kind == memory_kind::pageable && !each.device_writes;
  };
  const bool up = pageable(from) && here(to) && facts.read != read_mode::stream;
  const bool down = pageable(to) && here(from);
  const bool staged =
      (up || down) && rows.row_bytes <= widest_staged_bytes && !facts.stream.capturing;
  if (!staged && !(here(to) && here(from))) {
    // A piece for each narrow row takes longer to plan than to copy.
    const bool pinned_up = from.kind == memory_kind::pinned && here(to);
    const bool pinned_down = to.kind == memory_kind::pinned && here(from);
    const bool served = (pinned_up || pinned_down) && rows.row_bytes <= widest_staged_bytes &&
                        has_gaps(pinned_up ? src : dst) &&
                        choose_piece_route(shape, facts).api == api::kernel &&
                        kernel_takes(rows, dst, src, facts);
    return served ? std::optional{staging::none} : std::nullopt;
  }
  shape.reachable = true;
  const bool one_range = up ? is_one_range(dst, group.rows.dst_stride, rows.row_bytes)
                            : is_one_range(src, group.rows.src_stride, rows.row_bytes);
  const bool served = staged && one_range ? facts.kernel != kernel_use::always
                                          : choose_piece_route(shape, facts).api == api::kernel;
  if (!served) return {};
  if (!staged) return staging::none;
  return up ? staging::in : staging::out;
}

/// Has the kernel read some host numbers, which the plan then refers to.
void load_index(plan& out, kernel_rows& rows, slot into, std::span<const std::uint64_t> numbers) {
  if (numbers.empty()) return;
  out.steps.push_back(load_step{into, std::as_bytes(numbers)});
  rows.index = into;
  rows.side.index_stride_bytes = rows.side.index_bytes = sizeof(std::uint64_t);
}

void plan_by_kernel(plan& out, const row_geometry& rows, const row_selection& dst,
                    const row_selection& src, const call_facts& facts) {
  row_launch indices{kernel_rows_of(dst), kernel_rows_of(src), 0, dst.count};
  load_index(out, indices.dst, slot::dst_index, dst.numbers);
  load_index(out, indices.src, slot::src_index, src.numbers);
  out.reports_bad_index = dst.on_device || src.on_device;
  if (dst.on_device && dst.count > 1) {  // It may have repeats.
    const std::size_t nbytes = std::bit_ceil(2 * dst.count) * sizeof(std::uint64_t);
    indices.claims = {out.reserve(nbytes), nbytes};
    out.steps.push_back(clear_step{*indices.claims});
  }
  if (plan_layers_through_scratch(out, rows, dst, src, indices, facts)) return;
  out.describe(out.reports_bad_index
                   ? explanation{.api = api::kernel, .reason = "the index is on the device"}
                   : by_row_kernel);
  for (std::size_t i = 0; i < rows.groups.size(); ++i) {
    row_launch::load(out, rows.for_kernel[i]);
    indices.add_to(out, rows.groups[i], rows.for_kernel[i], facts);
  }
}

/// Plain rows between pageable memory and the device. A block has some in the order of the call.
void plan_staged(plan& out, const row_geometry& rows, const row_selection& dst,
                 const row_selection& src, side staged, const call_facts& facts) {
  const bool up = staged == side::src;
  const std::size_t row_bytes = rows.row_bytes;
  const layer_pair ends = rows.groups.front().layers.front();
  const axis pitches = rows.groups.front().rows;
  const row_selection& on_device = up ? dst : src;
  const std::ptrdiff_t device_pitch = up ? pitches.dst_stride : pitches.src_stride;
  const bool one_range = is_one_range(on_device, device_pitch, row_bytes);
  const std::size_t chunk_bytes = facts.chunk_bytes_for(dst.count * row_bytes, staged);
  const auto packed = static_cast<std::ptrdiff_t>(row_bytes);
  out.describe(one_range ? facts.explain_rule(chunk_bytes) : by_row_kernel);

  auto& chunks = out.stage(staged, dst.count * row_bytes);
  for (std::size_t first = 0; first < dst.count; first += chunk_bytes / row_bytes) {
    const std::size_t count = std::min(chunk_bytes / row_bytes, dst.count - first);
    const host_rows host_side{at_offset(ends.origin(staged)),
                              up ? pitches.src_stride : pitches.dst_stride,
                              (up ? src : dst).numbers,
                              first,
                              count,
                              row_bytes};
    std::byte* const far =
        at_offset(ends.origin(other(staged))) +
        (on_device.numbers.empty() ? static_cast<std::ptrdiff_t>(first) * device_pitch : 0);
    const layer_pair chunk = up ? layer_pair{far, nullptr, ends.dst_memory, &staging_memory}
                                : layer_pair{nullptr, far, &staging_memory, ends.src_memory};
    out.add_chunk(chunks, host_side, count * row_bytes, [&] {
      if (one_range) {
        out.steps.push_back(copy_step{{chunk.dst, chunk.src, count * row_bytes},
                                      {chunk.dst_memory->in, chunk.src_memory->in}});
        return;
      }
      row_geometry part{{layer_group::of_runs(row_bytes, up ? device_pitch : packed,
                                              up ? packed : device_pitch, chunk)}};
      part.summarise(facts.device);
      row_launch indices{kernel_rows_of(dst), kernel_rows_of(src), 0, count};
      (up ? indices.src : indices.dst).side.rows = count;
      if (!on_device.numbers.empty()) {
        load_index(out, up ? indices.dst : indices.src, slot::pieces,
                   std::span{on_device.numbers}.subspan(first, count));
      }
      indices.add_to(out, part.groups.front(), part.for_kernel.front(), facts);
    });
  }
}

void plan_as_pieces(plan& out, const row_geometry& rows, const row_selection& dst,
                    const row_selection& src, const call_facts& facts) {
  const std::size_t runs = shape_of(rows, dst.count).count;
  if (runs > most_runs_as_pieces && !rows.plain) {
    refuse("the rows have ", runs, " separate runs, too many without the kernel; pin the host ",
           "side, or copy fewer at once");
  }
  request asked{facts, runs};
  const operand_names names;
  long_loop loop;
  for (std::size_t i = 0; i < dst.count; ++i) {
    for (const layer_group& group : rows.groups) {
      group.for_each_run(
          dst.row(i), src.row(i),
          [&](std::byte* to, const std::byte* from, const layer_pair& layer) {
            loop.step();
            asked.add({{to, from, group.row.run_bytes}, layer.dst_memory, layer.src_memory}, names);
          });
    }
  }
  std::move(asked).move_into(out);
}

}  // namespace

void row_geometry::summarise(int device) {
  one_row = {.first_bytes = groups.front().row.run_bytes};
  for_kernel.reserve(groups.size());
  for (const layer_group& group : groups) {
    one_row.count += group.runs_a_row();
    one_row.total_bytes += group.runs_a_row() * group.row.run_bytes;
    one_row.reachable =
        one_row.reachable && group.row.axes.size() <= kernels::rows_arguments::most_axes;
    kernel_group& made = for_kernel.emplace_back();
    made.skew = static_cast<std::uintptr_t>(group.rows.dst_stride | group.rows.src_stride);
    for (const axis& each : group.row.axes) {
      made.skew |= static_cast<std::uintptr_t>(each.dst_stride | each.src_stride);
    }
    batch_shape memory;
    made.starts.reserve(group.layers.size());
    for (const auto& [dst, src, to, from] : group.layers) {
      memory.add_memory(*to, *from, device);
      one_row.add_memory(*to, *from, device);
      made.skew |= address_of(dst) ^ address_of(src);
      made.starts.push_back(
          {address_of(dst) + to->device_offset, address_of(src) + from->device_offset});
    }
    made.kind = memory.kind();
  }
}

kernel_rows kernel_rows_of(const row_selection& selected) noexcept {
  const row_index index = selected.on_device.value_or(row_index{});
  return {{0, selected.rows, 0, address_of(index.data), index.stride_bytes, index.item_bytes,
           index.is_signed ? 1U : 0U}};
}

bool kernel_takes(const row_geometry& rows, const row_selection& dst, const row_selection& src,
                  const call_facts& facts) noexcept {
  const auto reachable = [&](const row_selection& each) {
    return !each.on_device || each.index_memory.reachable_from(facts.device);
  };
  return facts.kernel != kernel_use::never && rows.one_row.reachable &&
         !(facts.read == read_mode::now && rows.one_row.from_host) && reachable(dst) &&
         reachable(src) && facts.kernels.why_not(load_when::needed) == nullptr;
}

void row_launch::load(plan& out, const row_geometry::kernel_group& layers) {
  if (layers.starts.size() == 1) return;
  out.steps.push_back(load_step{slot::layers, std::as_bytes(std::span{layers.starts})});
}

void row_launch::add_to(plan& out, const layer_group& group,
                        const row_geometry::kernel_group& layers, const call_facts& facts) const {
  kernels::rows_arguments rows{dst.side, src.side, count, group.row.run_bytes};
  rows.layers = layers.starts.size();
  if (rows.layers == 1) {
    rows.dst.data += layers.starts.front().dst;
    rows.src.data += layers.starts.front().src;
  }
  rows.dst.pitch_bytes = group.rows.dst_stride;
  rows.src.pitch_bytes = group.rows.src_stride;
  for (const auto& [extent, dst_stride, src_stride] : std::views::reverse(group.row.axes)) {
    rows.axes[rows.axis_count++] = {extent, dst_stride, src_stride};
    rows.runs *= extent;
  }
  if (claims) {
    rows.claims = claims->begin;
    rows.claim_bits = std::countr_zero(claims->nbytes / sizeof(std::uint64_t));
  }
  const std::size_t runs = rows.layers * rows.runs;
  const std::size_t most_rows = divide_up(most_bytes_a_launch(layers.kind), runs * rows.run_bytes);
  for (rows.first = first; rows.first < first + count; rows.first += rows.count) {
    rows.count = std::min<std::size_t>(most_rows, first + count - rows.first);
    rows.segment_bytes = segment_bytes(rows.count * runs * rows.run_bytes);
    const std::size_t warps = rows.count * runs * divide_up(rows.run_bytes, rows.segment_bytes);
    const auto mark = out.launch(rows, facts.blocks_for(warps * kernels::warp_size, layers.kind,
                                                        bytes_a_warp(rows.run_bytes, layers.skew)));
    mark(rows.dst.data, group.layers.front().dst_memory->in);
    mark(rows.src.data, group.layers.front().src_memory->in);
    mark(rows.dst.index, dst.index);
    mark(rows.src.index, src.index);
    if (rows.layers > 1) mark(rows.layer_table, slot::layers);
    if (claims) mark(rows.claims, slot::scratch);
    if (out.reports_bad_index) mark(rows.bad_index, slot::bad_index);
  }
}

void plan_rows(plan& out, const row_geometry& rows, const row_selection& dst,
               const row_selection& src, const call_facts& facts) {
  if (dst.count == 0 || rows.groups.empty()) return;
  const auto chosen = dst.on_device || src.on_device ? std::optional{staging::none}
                                                     : staging_as_rows(rows, dst, src, facts);
  if (!chosen) {
    plan_as_pieces(out, rows, dst, src, facts);
    return;
  }
  out.nbytes += dst.count * rows.row_bytes;
  if (chosen == staging::none) {
    plan_by_kernel(out, rows, dst, src, facts);
  } else {
    plan_staged(out, rows, dst, src, chosen == staging::in ? side::src : side::dst, facts);
  }
}

}  // namespace streamcopy::detail
