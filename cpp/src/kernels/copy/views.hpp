#pragma once

#include "kernels/basics.hpp"

// Copying between strided views, a unit of 1 to 16 bytes at a time.
namespace streamcopy::kernels {

constexpr unsigned most_axes = 8;

struct view_axis {
  u64 extent;
  i64 dst_stride;
  i64 src_stride;
};

struct view_place {
  u64 dst;
  u64 src;

  STREAMCOPY_DEVICE void advance(u64 steps, const view_axis& along) {
    dst += steps * static_cast<u64>(along.dst_stride);
    src += steps * static_cast<u64>(along.src_stride);
  }
};

/// A thread takes a few units at a time, so that their loads overlap.
struct strided_arguments {
  static constexpr unsigned units_a_thread = 4;

  view_place origin;
  u64 points;
  unsigned unit_bytes;
  unsigned axis_count;
  view_axis axes[most_axes];   // Innermost first.
  u64 reciprocals[most_axes];  // 2^64 / extent, rounded up. Zero if there are 2^32 points.

  /// `at(point, 0)` by multiplications, which are several times quicker than divisions.
  [[nodiscard]] STREAMCOPY_DEVICE view_place at(u64 point) const {
    if (reciprocals[0] == 0) return at(point, 0);
    view_place place = origin;
    auto left = static_cast<unsigned>(point);
    for (unsigned axis = 0; axis + 1 < axis_count; ++axis) {
      const u64 low = u64{left} * static_cast<unsigned>(reciprocals[axis]);
      const u64 high = u64{left} * static_cast<unsigned>(reciprocals[axis] >> 32);
      const auto quotient = static_cast<unsigned>((high + (low >> 32)) >> 32);
      place.advance(left - (quotient * static_cast<unsigned>(axes[axis].extent)), axes[axis]);
      left = quotient;
    }
    place.advance(left, axes[axis_count - 1]);
    return place;
  }

  [[nodiscard]] STREAMCOPY_DEVICE view_place at(u64 point, unsigned first_axis) const {
    view_place place = origin;
    for (unsigned axis = first_axis; axis + 1 < axis_count; ++axis) {
      place.advance(point % axes[axis].extent, axes[axis]);
      point /= axes[axis].extent;
    }
    if (first_axis < axis_count) place.advance(point, axes[axis_count - 1]);
    return place;
  }
};

/// How a block covers a tile, with neighbouring threads along one of its two axes.
struct tile_walk {
  unsigned lanes;  // Threads along that axis,
  unsigned lines;  // and such lines at once.
  unsigned turns;  // Passes that it takes to reach the end of a line.
};

/// For a transposition: the destination is densest along the first axis, and the source along the
/// second. A block takes a tile of the two, which turns round in shared memory. `points` counts
/// them.
struct tiled_arguments : strided_arguments {
  static constexpr unsigned tile_bytes = 16384;

  /// The most passes over a tile.
  static STREAMCOPY_DEVICE constexpr unsigned passes(unsigned unit_bytes) {
    return tile_bytes / block_size / (unit_bytes < 4 ? 4 : unit_bytes);
  }

  unsigned tile[2];
  unsigned tiles[2];
  tile_walk walks[2];
};

template <class Visit>
STREAMCOPY_DEVICE void with_unit(unsigned nbytes, Visit visit) {
  switch (nbytes) {
    case 16: visit(quad{}); break;
    case 8: visit(u64{}); break;
    case 4: visit(unsigned{}); break;
    case 2: visit(static_cast<unsigned short>(0)); break;
    default: visit(char{});
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const strided_arguments& arguments, thread_place me) {
  constexpr unsigned count = strided_arguments::units_a_thread;
  with_unit(arguments.unit_bytes, [&](auto sample) {
    for (u64 first = me.index; first < arguments.points; first += count * me.total) {
      decltype(sample) loaded[count] = {};
      u64 dsts[count] = {};
      STREAMCOPY_UNROLL
      for (unsigned i = 0; i < count; ++i) {
        if (first + (i * me.total) >= arguments.points) break;
        const view_place place = arguments.at(first + (i * me.total));
        loaded[i] = gpu.template load<decltype(sample)>(place.src);
        dsts[i] = place.dst;
      }
      STREAMCOPY_UNROLL
      for (unsigned i = 0; i < count; ++i) {
        if (dsts[i] != 0) gpu.store(dsts[i], loaded[i]);
      }
    }
  });
}

struct tile_memory {
  quad bytes[tiled_arguments::tile_bytes * 3 / 2 / sizeof(quad)];  // With room for an odd pitch.
};

/// One axis of a tile, on one side.
struct tile_edge {
  unsigned extent;
  unsigned cell_step;
  i64 stride;
};

/// Calls `visit(pass, address, cell)` for each of a thread's units, with additions alone.
template <unsigned Passes, class Visit>
STREAMCOPY_DEVICE void walk_tile(const tile_walk& walk, unsigned thread, u64 corner,
                                 const tile_edge& along, const tile_edge& across, Visit visit) {
  const unsigned first = thread % walk.lanes;
  unsigned line = thread / walk.lanes;
  if (line >= walk.lines) return;
  u64 line_start = corner + (first * along.stride) + (line * across.stride);
  u64 address = line_start;
  unsigned place = first;
  STREAMCOPY_UNROLL
  for (unsigned pass = 0, turn = 0; pass < Passes; ++pass) {
    if (place < along.extent && line < across.extent) {
      visit(pass, address, (place * along.cell_step) + (line * across.cell_step));
    }
    if (++turn < walk.turns) {
      place += walk.lanes;
      address += walk.lanes * along.stride;
    } else {
      turn = 0;
      place = first;
      line += walk.lines;
      address = line_start += walk.lines * across.stride;
    }
  }
}

template <class Unit, class Gpu>
STREAMCOPY_DEVICE void copy_tiles(Gpu& gpu, const tiled_arguments& arguments, thread_place me) {
  constexpr unsigned passes = tiled_arguments::passes(sizeof(Unit));
  auto* cells = reinterpret_cast<Unit*>(gpu.template shared<tile_memory>().bytes);
  const view_axis& down = arguments.axes[0];
  const view_axis& across = arguments.axes[1];
  const unsigned pitch = arguments.tile[1] | 1;  // Against bank conflicts.
  for (u64 next = me.block(); next < arguments.points; next += me.blocks()) {
    const auto tile = static_cast<unsigned>(next);
    const unsigned rest = tile / arguments.tiles[0];
    const u64 top = u64{tile % arguments.tiles[0]} * arguments.tile[0];
    const u64 left = u64{rest % arguments.tiles[1]} * arguments.tile[1];
    view_place corner = arguments.at(rest / arguments.tiles[1], 2);
    corner.advance(top, down);
    corner.advance(left, across);
    const auto height = static_cast<unsigned>(least<u64>(down.extent - top, arguments.tile[0]));
    const auto width = static_cast<unsigned>(least<u64>(across.extent - left, arguments.tile[1]));
    const auto walk_source = [&](auto visit) {
      walk_tile<passes>(arguments.walks[1], me.in_block(), corner.src,
                        {width, 1, across.src_stride}, {height, pitch, down.src_stride}, visit);
    };
    Unit loaded[passes] = {};
    walk_source([&](unsigned pass, u64 address, unsigned) {
      loaded[pass] = gpu.template load<Unit>(address);
    });
    gpu.sync_block();
    walk_source([&](unsigned pass, u64, unsigned cell) { cells[cell] = loaded[pass]; });
    gpu.sync_block();
    walk_tile<passes>(
        arguments.walks[0], me.in_block(), corner.dst, {height, pitch, down.dst_stride},
        {width, 1, across.dst_stride},
        [&](unsigned, u64 address, unsigned cell) { gpu.store(address, cells[cell]); });
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const tiled_arguments& arguments, thread_place me) {
  with_unit(arguments.unit_bytes,
            [&](auto sample) { copy_tiles<decltype(sample)>(gpu, arguments, me); });
}

}  // namespace streamcopy::kernels
