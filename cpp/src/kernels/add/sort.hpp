#pragma once

#include "kernels/indices.hpp"

// Grouping rows by destination: a stable radix sort, of three steps a pass.
namespace streamcopy::kernels {

/// Row `source` is to be added to `row`. In a sorted list, each row's entries form a run.
struct alignas(8) entry {
  static constexpr unsigned none = ~0U;

  unsigned row;
  unsigned source;  // `none` for an entry that only holds a place.
};

struct sort_pass {
  static constexpr unsigned most_bits = 10;
  static constexpr unsigned most_digits = 1U << most_bits;
  static constexpr unsigned a_thread = 8;
  static constexpr unsigned tile = a_thread * block_size;

  u64 count;
  u64 entries;
  u64 sorted;
  u64 table;   // For each tile and digit: how many entries, and after the scan where they go.
  u64 totals;  // For each 32 digits. The table leaves out those of the digits before.
  unsigned shift;
  unsigned bits;  // At least 5.

  [[nodiscard]] STREAMCOPY_DEVICE u64 tiles() const { return (count + tile - 1) / tile; }
  [[nodiscard]] STREAMCOPY_DEVICE unsigned digits() const { return 1U << bits; }
  [[nodiscard]] STREAMCOPY_DEVICE unsigned digit_of(entry one) const {
    return (one.row >> shift) & (digits() - 1);
  }
  [[nodiscard]] STREAMCOPY_DEVICE u64 cell(u64 which_tile, unsigned digit) const {
    return table + (((which_tile << bits) + digit) * sizeof(unsigned));
  }
};

/// A warp's entries are consecutive, which keeps the sort stable.
STREAMCOPY_DEVICE u64 position_in(u64 tile, thread_place me, unsigned k) {
  const unsigned warp = me.in_block() / warp_size;
  return (tile * sort_pass::tile) + (((warp * sort_pass::a_thread) + k) * warp_size) +
         (me.in_block() % warp_size);
}

template <class Gpu>
STREAMCOPY_DEVICE void load_entries(Gpu& gpu, const sort_pass& pass, u64 tile, thread_place me,
                                    entry (&found)[sort_pass::a_thread]) {
  STREAMCOPY_UNROLL
  for (unsigned k = 0; k < sort_pass::a_thread; ++k) {
    const u64 position = position_in(tile, me, k);
    found[k] = position < pass.count
                   ? gpu.template load<entry>(pass.entries + (position * sizeof(entry)))
                   : entry{};
  }
}

/// Returns the position + 1 of an index that is out of range, or zero.
template <class Gpu>
STREAMCOPY_DEVICE u64 make_entries(Gpu& gpu, const sort_pass& pass, const row_pairs& rows, u64 tile,
                                   thread_place me, entry (&made)[sort_pass::a_thread]) {
  if (position_in(tile, me, 0) >= pass.count) return 0;
  u64 to[sort_pass::a_thread];
  u64 from[sort_pass::a_thread];
  STREAMCOPY_UNROLL
  for (unsigned k = 0; k < sort_pass::a_thread; ++k) {
    to[k] = from[k] = least(position_in(tile, me, k), pass.count - 1);
  }
  look_up(gpu, rows.dst, to);
  look_up(gpu, rows.src, from);
  u64 bad = 0;
  STREAMCOPY_UNROLL
  for (unsigned k = 0; k < sort_pass::a_thread; ++k) {
    const u64 position = position_in(tile, me, k);
    if (position >= pass.count) break;
    const bool good = to[k] < rows.dst.rows && from[k] < rows.src.rows;
    made[k] = good ? entry{static_cast<unsigned>(to[k]), static_cast<unsigned>(from[k])}
                   : entry{0, entry::none};
    if (!good) bad = position + 1;
    gpu.store(pass.entries + (position * sizeof(entry)), made[k]);
  }
  return bad;
}

/// The first pass makes the entries from `rows`.
template <class Gpu>
STREAMCOPY_DEVICE void count_digits(Gpu& gpu, const sort_pass& pass, const row_pairs& rows,
                                    thread_place me) {
  struct tally {
    unsigned seen[sort_pass::most_digits];
  };
  auto& seen = gpu.template shared<tally>().seen;
  u64 bad = 0;
  for (u64 tile = me.block(); tile < pass.tiles(); tile += me.blocks()) {
    entry mine[sort_pass::a_thread] = {};
    if (pass.shift > 0) {
      load_entries(gpu, pass, tile, me, mine);
    } else if (const u64 found = make_entries(gpu, pass, rows, tile, me, mine)) {
      bad = found;
    }
    for (unsigned digit = me.in_block(); digit < pass.digits(); digit += block_size) {
      seen[digit] = 0;
    }
    gpu.sync_block();
    STREAMCOPY_UNROLL
    for (unsigned k = 0; k < sort_pass::a_thread; ++k) {
      if (position_in(tile, me, k) < pass.count) gpu.increment(seen[pass.digit_of(mine[k])]);
    }
    gpu.sync_block();
    for (unsigned digit = me.in_block(); digit < pass.digits(); digit += block_size) {
      gpu.store(pass.cell(tile, digit), seen[digit]);
    }
  }
  rows.report(gpu, bad);
}

/// A block takes 32 digits, a lane one of them, and a warp a stretch of the tiles.
template <class Gpu>
STREAMCOPY_DEVICE void scan_digits(Gpu& gpu, const sort_pass& pass, thread_place me) {
  struct sums {
    unsigned of_stretch[warps_in_a_block][warp_size];
    unsigned of_digit[warp_size];
  };
  constexpr unsigned in_flight = 16;
  auto& all = gpu.template shared<sums>();
  const unsigned lane = me.in_block() % warp_size;
  const unsigned warp = me.in_block() / warp_size;
  const auto digit = static_cast<unsigned>((me.block() * warp_size) + lane);
  const u64 stretch = (pass.tiles() + warps_in_a_block - 1) / warps_in_a_block;
  const u64 end = least((warp + 1) * stretch, pass.tiles());
  const auto for_each_tile = [&](auto visit) {
    for (u64 first = warp * stretch; first < end; first += in_flight) {
      unsigned counts[in_flight];
      STREAMCOPY_UNROLL
      for (unsigned k = 0; k < in_flight; ++k) {
        counts[k] = first + k < end ? gpu.template load<unsigned>(pass.cell(first + k, digit)) : 0;
      }
      STREAMCOPY_UNROLL
      for (unsigned k = 0; k < in_flight; ++k) {
        if (first + k < end) visit(first + k, counts[k]);
      }
    }
  };

  unsigned sum = 0;
  for_each_tile([&](u64, unsigned count) { sum += count; });
  all.of_stretch[warp][lane] = sum;
  gpu.sync_block();
  unsigned next = 0;
  for (unsigned earlier = 0; earlier < warp; ++earlier) next += all.of_stretch[earlier][lane];
  if (warp == warps_in_a_block - 1) all.of_digit[lane] = next + sum;
  gpu.sync_block();
  for (unsigned lower = 0; lower < lane; ++lower) next += all.of_digit[lower];
  if (me.in_block() == block_size - 1) {
    gpu.store(pass.totals + (me.block() * sizeof(unsigned)), next + sum);
  }
  for_each_tile([&](u64 tile, unsigned count) {
    gpu.store(pass.cell(tile, digit), next);
    next += count;
  });
}

template <class Gpu>
STREAMCOPY_DEVICE void place_entries(Gpu& gpu, const sort_pass& pass, thread_place me) {
  struct offsets {
    unsigned short in_tile[warps_in_a_block][sort_pass::most_digits];
    unsigned of_tile[sort_pass::most_digits];
    unsigned totals[warp_size];
  };
  auto& all = gpu.template shared<offsets>();
  const unsigned lane = me.in_block() % warp_size;
  auto& of_my_warp = all.in_tile[me.in_block() / warp_size];
  if (me.in_block() < pass.digits() / warp_size) {
    all.totals[lane] = gpu.template load<unsigned>(pass.totals + (lane * sizeof(unsigned)));
  }
  for (u64 tile = me.block(); tile < pass.tiles(); tile += me.blocks()) {
    entry mine[sort_pass::a_thread];
    load_entries(gpu, pass, tile, me, mine);
    for (unsigned digit = lane; digit < pass.digits(); digit += warp_size) of_my_warp[digit] = 0;
    unsigned rank[sort_pass::a_thread] = {};
    STREAMCOPY_UNROLL
    for (unsigned k = 0; k < sort_pass::a_thread; ++k) {
      if (position_in(tile, me, k) - lane >= pass.count) break;
      const unsigned digit = pass.digit_of(mine[k]);
      gpu.sync_warp();
      const unsigned before = of_my_warp[digit];
      const unsigned peers = gpu.match(digit, pass.bits, position_in(tile, me, k) < pass.count);
      rank[k] = before + gpu.count_bits(peers & ((1U << lane) - 1));
      gpu.sync_warp();
      if (peers >> lane == 1) of_my_warp[digit] = static_cast<unsigned short>(rank[k] + 1);
    }
    gpu.sync_block();
    for (unsigned digit = me.in_block(); digit < pass.digits(); digit += block_size) {
      auto first = gpu.template load<unsigned>(pass.cell(tile, digit));
      unsigned short sum = 0;
      STREAMCOPY_UNROLL
      for (unsigned warp = 0; warp < warps_in_a_block; ++warp) {
        const unsigned short count = all.in_tile[warp][digit];
        all.in_tile[warp][digit] = sum;
        sum += count;
      }
      for (unsigned lower = 0; lower < digit / warp_size; ++lower) first += all.totals[lower];
      all.of_tile[digit] = first;
    }
    gpu.sync_block();
    STREAMCOPY_UNROLL
    for (unsigned k = 0; k < sort_pass::a_thread; ++k) {
      if (position_in(tile, me, k) >= pass.count) break;
      const unsigned digit = pass.digit_of(mine[k]);
      const u64 place = u64{all.of_tile[digit]} + of_my_warp[digit] + rank[k];
      gpu.store(pass.sorted + (place * sizeof(entry)), mine[k]);
    }
    gpu.sync_block();
  }
}

}  // namespace streamcopy::kernels
