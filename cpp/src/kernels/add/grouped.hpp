#pragma once

#include "kernels/add/sum.hpp"

// The grouped route: a sort and some levels of sums. All its steps are one launch, so that it costs
// little when it stands down for atomics. Blocks draw tickets for pieces of work in order, and wait
// only for earlier tickets. Those are held by running blocks, so any number of SMs will do.
namespace streamcopy::kernels {

/// The words by which the blocks agree.
struct grouping_state {
  u64 grouped;  // Whether this route runs at all.

  [[nodiscard]] STREAMCOPY_DEVICE u64 drawn() const { return grouped + 128; }
  [[nodiscard]] STREAMCOPY_DEVICE u64 finished() const { return grouped + 256; }
  [[nodiscard]] STREAMCOPY_DEVICE u64 deepest_level() const { return grouped + 384; }
  static constexpr u64 nbytes = 512;
};

/// It takes one block, which sets the state up.
struct sample_arguments {
  static constexpr unsigned a_thread = 4;
  static constexpr unsigned samples = a_thread * block_size;
  static constexpr unsigned bucket_bits = 12;

  row_side dst;
  u64 count;
  grouping_state state;
  unsigned hot_samples;  // The rows are grouped if one turns up this often. Zero: in any case.

  /// One from each of equal stretches, jittered so that no period in the index fools it.
  [[nodiscard]] STREAMCOPY_DEVICE u64 position(unsigned sample) const {
    return ((sample * u64{256}) + (mix(sample) >> 56)) * count / (samples * u64{256});
  }
  [[nodiscard]] static STREAMCOPY_DEVICE unsigned bucket(u64 row) {
    return static_cast<unsigned>(mix(row) >> (64 - bucket_bits));
  }
  [[nodiscard]] static STREAMCOPY_DEVICE u64 mix(u64 value) {
    value *= 0x9e3779b97f4a7c15;
    return (value ^ (value >> 32)) * 0x9e3779b97f4a7c15;
  }
};

struct grouped_arguments {
  static constexpr unsigned most_passes = 4;
  static constexpr unsigned most_levels = 10;

  struct level {
    u64 count;
    u64 span;
    u64 next_entries;
    u64 partials;
  };

  row_pairs rows;
  grouping_state state;
  u64 entries[2];
  u64 table;
  u64 totals;
  u64 width;
  unsigned passes;
  unsigned bits;
  number type;
  bool dst_aligned;
  bool by_vectors;
  unsigned steps;
  unsigned first_ticket[(3 * most_passes) + most_levels + 1];  // Of each step, and then the total.
  level levels[most_levels];
};

template <class Gpu>
STREAMCOPY_DEVICE bool finds_hot_row(Gpu& gpu, const sample_arguments& arguments, thread_place me) {
  constexpr unsigned buckets = 1U << sample_arguments::bucket_bits;
  struct tally {
    unsigned seen[buckets];
    unsigned hot;
  };
  auto& all = gpu.template shared<tally>();
  u64 rows[sample_arguments::a_thread];
  STREAMCOPY_UNROLL
  for (unsigned k = 0; k < sample_arguments::a_thread; ++k) {
    rows[k] = arguments.position((k * block_size) + me.in_block());
  }
  look_up(gpu, arguments.dst, rows);
  for (unsigned i = me.in_block(); i < buckets; i += block_size) all.seen[i] = 0;
  if (me.in_block() == 0) all.hot = 0;
  gpu.sync_block();
  STREAMCOPY_UNROLL
  for (const u64 row : rows) {
    const unsigned before = gpu.increment(all.seen[sample_arguments::bucket(row)]);
    if (before + 1 == arguments.hot_samples) gpu.increment(all.hot);
  }
  gpu.sync_block();
  return all.hot != 0;
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const sample_arguments& arguments, thread_place me) {
  const bool grouped = arguments.hot_samples == 0 || finds_hot_row(gpu, arguments, me);
  if (me.in_block() != 0) return;
  gpu.store(arguments.state.grouped, grouped ? 1U : 0U);
  gpu.store(arguments.state.drawn(), 0U);
  gpu.store(arguments.state.finished(), 0U);
  gpu.store(arguments.state.deepest_level(), 0U);
}

template <class Gpu>
STREAMCOPY_DEVICE void run_sort_step(Gpu& gpu, const grouped_arguments& all, unsigned step,
                                     thread_place me) {
  const unsigned number = step / 3;
  const sort_pass pass{all.rows.count,
                       all.entries[number % 2],
                       all.entries[(number + 1) % 2],
                       all.table,
                       all.totals,
                       number * all.bits,
                       all.bits};
  switch (step % 3) {
    case 0: count_digits(gpu, pass, all.rows, me); break;
    case 1: scan_digits(gpu, pass, me); break;
    default: place_entries(gpu, pass, me);
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void run_level(Gpu& gpu, const grouped_arguments& all, unsigned number,
                                 thread_place me) {
  const auto& own = all.levels[number];
  sum_arguments sums{all.entries[all.passes % 2],
                     own.count,
                     own.span,
                     all.rows.dst,
                     all.rows.src,
                     all.width,
                     own.next_entries,
                     own.partials,
                     all.state.deepest_level(),
                     number,
                     all.dst_aligned};
  if (number == 0 && all.by_vectors) {
    with_vector_type(all.type, [&](auto sample) {
      sum_spans<decltype(sample), decltype(sample), 16 / sizeof(sample)>(gpu, sums, me);
    });
    return;
  }
  with_type(all.type, [&](auto sample) {
    using element = decltype(sample);
    using sum = decltype(widen(sample));
    if (number > 0) {
      const auto& before = all.levels[number - 1];
      sums.entries = before.next_entries;
      sums.src = {before.partials, 0, static_cast<i64>(all.width * sizeof(sum))};
    }
    if constexpr (sizeof(sum) != sizeof(element)) {  // Otherwise one instance serves all levels.
      if (number > 0) return sum_spans<element, sum, 1>(gpu, sums, me);
    }
    sum_spans<element, element, 1>(gpu, sums, me);
  });
}

struct drawn_work {
  unsigned step;
  unsigned ticket;
};

/// Returns once the work can start. Its step is past the last if there is none.
template <class Gpu>
STREAMCOPY_DEVICE drawn_work draw_work(Gpu& gpu, const grouped_arguments& all) {
  drawn_work next{0, gpu.fetch_add(all.state.drawn(), 1)};
  while (next.step < all.steps && next.ticket >= all.first_ticket[next.step + 1]) ++next.step;
  if (next.step == all.steps) return next;
  gpu.await_count(all.state.finished(), all.first_ticket[next.step]);
  if (next.step <= 3 * all.passes ||
      next.step - (3 * all.passes) <= gpu.template load<unsigned>(all.state.deepest_level())) {
    return next;
  }
  gpu.fetch_add(all.state.finished(), all.first_ticket[all.steps]);  // No partial sum is left.
  return {all.steps, 0};
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const grouped_arguments& all, thread_place me) {
  if (all.steps == 0 || gpu.template load<unsigned>(all.state.grouped) == 0) return;
  auto& drawn = gpu.template shared<drawn_work>();
  for (;;) {
    if (me.in_block() == 0) drawn = draw_work(gpu, all);
    gpu.sync_block();
    const auto [step, ticket] = drawn;
    if (step == all.steps) return;
    const u64 first = all.first_ticket[step];
    const thread_place place{((ticket - first) * block_size) + me.in_block(),
                             (all.first_ticket[step + 1] - first) * block_size};
    if (step < 3 * all.passes) {
      run_sort_step(gpu, all, step, place);
    } else {
      run_level(gpu, all, step - (3 * all.passes), place);
    }
    gpu.sync_block();
    if (me.in_block() == 0) gpu.fetch_add(all.state.finished(), 1);
  }
}

}  // namespace streamcopy::kernels
