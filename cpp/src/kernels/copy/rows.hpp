#pragma once

#include "kernels/copy/pieces.hpp"

namespace streamcopy::kernels {

struct row_axis {
  u64 extent;
  i64 dst_stride;
  i64 src_stride;
};

struct layer_start {
  u64 dst;
  u64 src;
};

/// A row is a run of bytes at each point of a grid, in each layer.
struct rows_arguments {
  static constexpr unsigned most_axes = 6;

  row_side dst;
  row_side src;
  u64 count;
  u64 run_bytes;
  u64 segment_bytes{};
  u64 bad_index{};  // Receives the position + 1 of an index that is out of range.
  u64 first{};      // The position to start from.
  u64 claims{};     // Cleared words, in which each row of dst gets one position. Zero: no repeats.
  u64 claim_bits{};
  u64 layers{1};
  u64 layer_table{};  // What to add to the sides' addresses. Zero: nothing.
  u64 runs{1};        // In one layer.
  u64 axis_count{};
  row_axis axes[most_axes]{};  // Innermost first.
};

/// Whether a position is the one that writes its row. All its segments get the same answer.
template <class Gpu>
STREAMCOPY_DEVICE bool wins_row(Gpu& gpu, const rows_arguments& arguments, u64 position, u64 row) {
  const u64 mask = (u64{1} << arguments.claim_bits) - 1;
  for (u64 slot = row * 0x9e3779b97f4a7c15 >> (64 - arguments.claim_bits);;
       slot = (slot + 1) & mask) {
    const u64 owner = gpu.claim(arguments.claims + (slot * sizeof(u64)), position + 1) - 1;
    if (owner == position) return true;
    if (row_at(gpu, arguments.dst, owner) == row) return false;
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const rows_arguments& arguments, thread_place me) {
  const u64 segment = arguments.segment_bytes;
  const u64 segments = (arguments.run_bytes + segment - 1) / segment;
  const u64 jobs_a_layer = arguments.runs * segments;
  const u64 jobs_a_row = arguments.layers * jobs_a_layer;
  copy_jobs(gpu, arguments.count * jobs_a_row, me, [&](u64 i) {
    const u64 position = arguments.first + (i / jobs_a_row);
    const u64 to = row_at(gpu, arguments.dst, position);
    const u64 from = row_at(gpu, arguments.src, position);
    if (to >= arguments.dst.rows || from >= arguments.src.rows) {
      gpu.store(arguments.bad_index, position + 1);
      return job{};
    }
    if (arguments.claims != 0 && !wins_row(gpu, arguments, position, to)) return job{};
    u64 within = i % jobs_a_row;
    layer_start start{};
    if (arguments.layer_table != 0) {
      start = gpu.template load<layer_start>(arguments.layer_table +
                                             (within / jobs_a_layer * sizeof(layer_start)));
      within %= jobs_a_layer;
    }
    const u64 offset = within % segments * segment;
    job found{start.dst + arguments.dst.address(to) + offset,
              start.src + arguments.src.address(from) + offset,
              least(arguments.run_bytes - offset, segment)};
    within /= segments;
    for (u64 each = 0; each < arguments.axis_count; ++each) {
      const row_axis along = arguments.axes[each];
      found.dst += within % along.extent * static_cast<u64>(along.dst_stride);
      found.src += within % along.extent * static_cast<u64>(along.src_stride);
      within /= along.extent;
    }
    return found;
  });
}

}  // namespace streamcopy::kernels
