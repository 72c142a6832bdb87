#include "plan/add.hpp"

#include <bit>

namespace streamcopy::detail {
namespace {

kernels::number number_of(const add_shape& shape) noexcept {
  return static_cast<kernels::number>(shape.format.type);
}

traffic traffic_of(const add_shape& shape) noexcept {
  return traffic_between(shape.dst_on_host, shape.src_on_host);
}

/// What all the launches of one call share.
struct add_launches {
  plan& out;
  const add_shape& shape;
  const kernel_rows& dst;
  const kernel_rows& src;
  const call_facts& facts;

  [[nodiscard]] kernels::row_pairs rows() const noexcept {
    return {dst.side, src.side, shape.count, 0};
  }

  template <class Arguments>
  [[nodiscard]] auto add(const Arguments& arguments, std::size_t blocks) const {
    const auto mark = out.launch(arguments, blocks);
    mark(arguments.rows.dst.index, dst.index);
    mark(arguments.rows.src.index, src.index);
    mark(arguments.rows.src.data, src.data);
    if (out.reports_bad_index) mark(arguments.rows.bad_index, slot::bad_index);
    return mark;
  }
};

/// `state` is where the grouped route says, in scratch memory, that it takes over.
void plan_atomics(const add_launches& call, add_route route, std::optional<std::size_t> state) {
  const add_shape& shape = call.shape;
  const bool scalars = route == add_route::scalar_atomics;
  const std::size_t units = scalars ? shape.format.width : shape.row_bytes() / 16;
  std::size_t team = std::bit_ceil(std::min<std::size_t>(units, kernels::warp_size));
  // With teams of one, no lane idles at the end of a row. That costs each a division.
  if (route != add_route::bulk_reduce && 8 * units < 7 * round_up(units, team)) team = 1;
  const kernels::atomic_arguments arguments{
      .rows = call.rows(),
      .grouped = state.value_or(0),
      .units = units,
      .team_shift = static_cast<unsigned>(std::countr_zero(team)),
      .type = number_of(shape),
      .dst_aligned_to_16 = shape.dst_alignment == 16};
  const std::size_t threads =
      divide_up(shape.count * round_up(units, team), kernels::atomic_arguments::in_flight);
  const auto launch = [&](const auto& typed) {
    const auto mark = call.add(typed, call.facts.blocks_for(threads, traffic_of(shape)));
    if (state) mark(typed.grouped, slot::scratch);
  };
  if (scalars) {
    launch(kernels::add_scalars_arguments{arguments});
  } else if (route == add_route::vector_atomics) {
    launch(kernels::add_vectors_arguments{arguments});
  } else {
    launch(kernels::add_in_bulk_arguments{arguments});
  }
}

void plan_groups(const add_launches& call, const grouping& groups, std::size_t scratch) {
  const add_shape& shape = call.shape;
  kernels::grouped_arguments all{
      .rows = call.rows(),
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
  const std::size_t at_once = call.facts.on_device.blocks / 2;  // Two for each SM.
  const auto mark =
      call.add(all, std::min(call.facts.blocks_for(most_threads, traffic_of(shape)), at_once));
  for (const auto* each :
       {&all.state.grouped, &all.entries[0], &all.entries[1], &all.table, &all.totals}) {
    mark(*each, slot::scratch);
  }
  for (std::size_t i = 0; i < groups.levels.size(); ++i) {
    if (i + 1 < groups.levels.size()) mark(all.levels[i].next_entries, slot::scratch);
    mark(all.levels[i].partials, slot::scratch);
  }
}

}  // namespace

void plan_additions(plan& out, const add_plan& chosen, const add_shape& shape,
                    const kernel_rows& dst, const kernel_rows& src, const call_facts& facts) {
  const add_launches call{out, shape, dst, src, facts};
  if (chosen.route != add_route::grouped && !chosen.groups_if_hot) {
    plan_atomics(call, chosen.route, {});
    return;
  }
  const grouping groups{shape};
  const std::size_t scratch = out.reserve(groups.scratch_bytes);
  const kernels::sample_arguments sample{dst.side,
                                         shape.count,
                                         {scratch + groups.state_at},
                                         chosen.groups_if_hot ? hot_samples(shape) : 0};
  const auto mark = out.launch(sample, 1);
  mark(sample.dst.index, dst.index);
  mark(sample.state.grouped, slot::scratch);
  // If the GPU is to choose, both routes are queued, and one of them returns at once.
  if (chosen.route > add_route::grouped) plan_atomics(call, chosen.route, sample.state.grouped);
  plan_groups(call, groups, scratch);
}

}  // namespace streamcopy::detail
