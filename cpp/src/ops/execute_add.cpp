#include "ops/execute_add.hpp"

#include "kernels/launch.hpp"

#include <bit>

namespace streamcopy::detail {
namespace {

struct adding {
  const add_shape& shape;
  const kernels::row_pairs& rows;
  const stream_scope& stream;
  kernels::gate verdict{};

  [[nodiscard]] kernels::number type() const noexcept {
    return static_cast<kernels::number>(shape.format.type);
  }

  [[nodiscard]] std::size_t blocks(std::size_t threads, bool on_host = false) const {
    return blocks_for(threads, on_host ? traffic::link : traffic::device, stream);
  }

  void add_by_atomics(add_route route) const {
    const bool scalars = route == add_route::scalar_atomics;
    const std::size_t units = scalars ? shape.format.width : shape.row_bytes() / 16;
    const std::size_t team = std::bit_ceil(std::min<std::size_t>(units, kernels::warp_size));
    const kernels::atomic_arguments arguments{
        .rows = rows,
        .verdict = verdict,
        .units = units,
        .team_shift = static_cast<unsigned>(std::countr_zero(team)),
        .type = type(),
        .dst_aligned_to_16 = shape.dst_alignment == 16};
    const std::size_t grid =
        blocks(divide_up(shape.count * round_up(units, team), kernels::atomic_arguments::in_flight),
               shape.src_on_host);
    if (scalars) {
      launch(kernels::add_scalars_arguments{arguments}, grid, stream);
    } else if (route == add_route::vector_atomics) {
      launch(kernels::add_vectors_arguments{arguments}, grid, stream);
    } else {
      launch(kernels::add_in_bulk_arguments{arguments}, grid, stream);
    }
  }

  /// Returns the address of the sorted entries.
  [[nodiscard]] std::uintptr_t sort(const grouping& groups, std::uintptr_t scratch) const {
    kernels::sort_pass pass{.verdict = verdict,
                            .count = shape.count,
                            .entries = scratch + groups.entries_at[0],
                            .table = scratch + groups.table_at,
                            .totals = scratch + groups.totals_at,
                            .bits = groups.bits_a_pass};
    const std::size_t grid = blocks(pass.tiles() * kernels::block_size);
    for (unsigned i = 1; i <= groups.passes; ++i, pass.shift += pass.bits) {
      const std::uintptr_t sorted = scratch + groups.entries_at[i % 2];
      launch(kernels::count_arguments{pass, rows}, grid, stream);
      launch(kernels::scan_arguments{pass}, pass.digits() / kernels::warp_size, stream);
      launch(kernels::place_arguments{pass, sorted}, grid, stream);
      pass.entries = sorted;
    }
    return pass.entries;
  }

  void add_by_groups(const grouping& groups, std::uintptr_t scratch) const {
    const std::size_t element_bytes = size_of(shape.format.type);
    kernels::sum_arguments sums{.verdict = verdict,
                                .entries = sort(groups, scratch),
                                .dst = rows.dst,
                                .src = rows.src,
                                .width = shape.format.width,
                                .type = type(),
                                .dst_aligned = shape.dst_alignment >= element_bytes};
    for (const grouping::level& each : groups.levels) {
      sums.count = each.count;
      sums.span = each.span;
      sums.next_entries = &each != &groups.levels.back() ? scratch + each.next_entries_at : 0;
      sums.partials = scratch + each.partials_at;
      const std::size_t spans = divide_up(each.count, each.span);
      const bool on_host = shape.dst_on_host || shape.src_on_host;
      if (&each != &groups.levels.front()) {
        launch(kernels::sum_partials_arguments{sums}, blocks(spans * sums.width, shape.dst_on_host),
               stream);
      } else if (groups.by_vectors) {
        launch(kernels::sum_vectors_arguments{sums},
               blocks(spans * shape.row_bytes() / 16, on_host), stream);
      } else {
        launch(kernels::sum_scalars_arguments{sums}, blocks(spans * sums.width, on_host), stream);
      }
      sums.entries = sums.next_entries;
      sums.src.data = sums.partials;
      sums.src.pitch_bytes =
          static_cast<kernels::i64>(sums.width * std::max<std::size_t>(element_bytes, 4));
    }
  }
};

}  // namespace

void execute_add(const add_plan& chosen, const add_shape& shape, const kernels::row_pairs& rows,
                 const grouping* groups, std::uintptr_t scratch, const stream_scope& stream) {
  adding work{shape, rows, stream};
  if (chosen.groups_if_hot) {  // Both routes are queued, and one of them returns at once.
    work.verdict = {scratch + groups->verdict_at};
    launch(
        kernels::sample_arguments{rows.dst, rows.count, work.verdict.address, hot_samples(shape)},
        1, stream);
  }
  if (chosen.route > add_route::grouped) work.add_by_atomics(chosen.route);
  if (groups != nullptr) work.add_by_groups(*groups, scratch);
}

}  // namespace streamcopy::detail
