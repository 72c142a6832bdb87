#include "ops/execute_add.hpp"

#include "driver/devices.hpp"
#include "kernels/launch.hpp"

#include <bit>

namespace streamcopy::detail {
namespace {

kernels::number number_of(const add_shape& shape) noexcept {
  return static_cast<kernels::number>(shape.format.type);
}

traffic traffic_of(const add_shape& shape) noexcept {
  return traffic_between(shape.dst_on_host, shape.src_on_host);
}

void add_by_atomics(add_route route, const add_shape& shape, const kernels::row_pairs& rows,
                    kernels::grouping_state unless, const stream_scope& stream) {
  const bool scalars = route == add_route::scalar_atomics;
  const std::size_t units = scalars ? shape.format.width : shape.row_bytes() / 16;
  std::size_t team = std::bit_ceil(std::min<std::size_t>(units, kernels::warp_size));
  // With teams of one, no lane idles at the end of a row. That costs each a division.
  if (route != add_route::bulk_reduce && 8 * units < 7 * round_up(units, team)) team = 1;
  const kernels::atomic_arguments arguments{
      .rows = rows,
      .grouped = unless.grouped,
      .units = units,
      .team_shift = static_cast<unsigned>(std::countr_zero(team)),
      .type = number_of(shape),
      .dst_aligned_to_16 = shape.dst_alignment == 16};
  const std::size_t threads =
      divide_up(shape.count * round_up(units, team), kernels::atomic_arguments::in_flight);
  const std::size_t blocks = blocks_for(threads, traffic_of(shape), stream);
  if (scalars) {
    launch(kernels::add_scalars_arguments{arguments}, blocks, stream);
  } else if (route == add_route::vector_atomics) {
    launch(kernels::add_vectors_arguments{arguments}, blocks, stream);
  } else {
    launch(kernels::add_in_bulk_arguments{arguments}, blocks, stream);
  }
}

void add_by_groups(const grouping& groups, const add_shape& shape, const kernels::row_pairs& rows,
                   std::uintptr_t scratch, const stream_scope& stream) {
  kernels::grouped_arguments all{
      .rows = rows,
      .state = {scratch + groups.state_at},
      .entries = {scratch + groups.entries_at[0], scratch + groups.entries_at[1]},
      .table = scratch + groups.table_at,
      .totals = scratch + groups.totals_at,
      .width = shape.format.width,
      .passes = groups.passes,
      .bits = groups.bits_a_pass,
      .type = number_of(shape),
      .dst_aligned = shape.dst_alignment >= size_of(shape.format.type),
      .by_vectors = groups.by_vectors};
  std::size_t most_threads = 0;
  const auto add_step = [&](std::size_t threads) {
    constexpr std::size_t most_tickets = 4096;
    const std::size_t tickets = std::min(divide_up(threads, kernels::block_size), most_tickets);
    all.first_ticket[all.steps + 1] = all.first_ticket[all.steps] + tickets;
    ++all.steps;
    most_threads = std::max(most_threads, threads);
  };
  const std::size_t by_tiles =
      divide_up(shape.count, kernels::sort_pass::tile) * kernels::block_size;
  for (unsigned i = 0; i < groups.passes; ++i) {
    add_step(by_tiles);
    add_step(kernels::warps_in_a_block << groups.bits_a_pass);
    add_step(by_tiles);
  }
  for (std::size_t i = 0; i < groups.levels.size(); ++i) {
    const auto& [count, span, next_entries_at, partials_at] = groups.levels[i];
    const bool last = i + 1 == groups.levels.size();
    all.levels[i] = {count, span, last ? 0 : scratch + next_entries_at, scratch + partials_at};
    const std::size_t columns = i == 0 && all.by_vectors ? shape.row_bytes() / 16 : all.width;
    add_step(divide_up(count, span) * columns);
  }
  const std::size_t at_once =
      2 * static_cast<std::size_t>(traits_of(stream.device()).multiprocessors);
  launch(all, std::min(blocks_for(most_threads, traffic_of(shape), stream), at_once), stream);
}

}  // namespace

void execute_add(const add_plan& chosen, const add_shape& shape, const kernels::row_pairs& rows,
                 const grouping* groups, std::uintptr_t scratch, const stream_scope& stream) {
  const kernels::grouping_state state{groups != nullptr ? scratch + groups->state_at : 0};
  if (groups != nullptr) {
    launch(kernels::sample_arguments{rows.dst, rows.count, state,
                                     chosen.groups_if_hot ? hot_samples(shape) : 0},
           1, stream);
  }
  // If the GPU is to choose, both routes are queued, and one of them returns at once.
  if (chosen.route > add_route::grouped) add_by_atomics(chosen.route, shape, rows, state, stream);
  if (groups != nullptr) add_by_groups(*groups, shape, rows, scratch, stream);
}

}  // namespace streamcopy::detail
