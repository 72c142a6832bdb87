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

/// A thread takes a unit.
struct strided_arguments {
  view_place origin;
  u64 points;
  unsigned unit_bytes;
  unsigned axis_count;
  view_axis axes[most_axes];  // Innermost first.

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

/// For a transposition: the destination is densest along the first axis, and the source along the
/// second. A block takes a tile of the two, which turns round in shared memory. `points` counts
/// them.
struct tiled_arguments : strided_arguments {
  static constexpr unsigned tile_bytes = 16384;
  static constexpr unsigned most_units = 4096;

  unsigned tile[2];
  u64 tiles[2];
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
  for (u64 i = me.index; i < arguments.points; i += me.total) {
    const view_place place = arguments.at(i, 0);
    with_unit(arguments.unit_bytes, [&](auto sample) {
      gpu.store(place.dst, gpu.template load<decltype(sample)>(place.src));
    });
  }
}

/// Splits a small number by another without dividing.
class splitter {
 public:
  STREAMCOPY_DEVICE explicit splitter(unsigned by) : by_{by}, reciprocal_{(~0U / by) + u64{1}} {}

  [[nodiscard]] STREAMCOPY_DEVICE unsigned quotient(unsigned value) const {
    return static_cast<unsigned>((value * reciprocal_) >> 32);
  }
  [[nodiscard]] STREAMCOPY_DEVICE unsigned remainder(unsigned value) const {
    return value - (quotient(value) * by_);
  }

 private:
  unsigned by_;
  u64 reciprocal_;
};

struct tile_memory {
  quad bytes[tiled_arguments::tile_bytes * 3 / 2 / sizeof(quad)];  // With room for an odd pitch.
};

template <class Unit, class Gpu>
STREAMCOPY_DEVICE void copy_tiles(Gpu& gpu, const tiled_arguments& arguments, thread_place me) {
  constexpr unsigned fitting = tiled_arguments::tile_bytes / sizeof(Unit);
  constexpr unsigned a_thread =
      (fitting < tiled_arguments::most_units ? fitting : tiled_arguments::most_units) / block_size;
  auto* turned = reinterpret_cast<Unit*>(gpu.template shared<tile_memory>().bytes);
  const view_axis& down = arguments.axes[0];
  const view_axis& across = arguments.axes[1];
  const splitter by_height{arguments.tile[0]};
  const splitter by_width{arguments.tile[1]};
  const unsigned pitch = arguments.tile[1] | 1;  // Against bank conflicts.
  for (u64 tile = me.block(); tile < arguments.points; tile += me.blocks()) {
    const u64 top = tile % arguments.tiles[0] * arguments.tile[0];
    const u64 rest = tile / arguments.tiles[0];
    const u64 left = rest % arguments.tiles[1] * arguments.tile[1];
    view_place corner = arguments.at(rest / arguments.tiles[1], 2);
    corner.advance(top, down);
    corner.advance(left, across);
    const auto height = static_cast<unsigned>(least<u64>(down.extent - top, arguments.tile[0]));
    const auto width = static_cast<unsigned>(least<u64>(across.extent - left, arguments.tile[1]));
    const auto for_each_unit = [&](bool reading, auto visit) {
      STREAMCOPY_UNROLL
      for (unsigned k = 0; k < a_thread; ++k) {
        const unsigned i = (k * block_size) + me.in_block();
        const unsigned row = reading ? by_width.quotient(i) : by_height.remainder(i);
        const unsigned column = reading ? by_width.remainder(i) : by_height.quotient(i);
        view_place place = corner;
        place.advance(row, down);
        place.advance(column, across);
        if (row < height && column < width) visit(k, place, turned[(row * pitch) + column]);
      }
    };
    Unit loaded[a_thread] = {};
    for_each_unit(true, [&](unsigned k, view_place place, Unit&) {
      loaded[k] = gpu.template load<Unit>(place.src);
    });
    gpu.sync_block();
    for_each_unit(true, [&](unsigned k, view_place, Unit& cell) { cell = loaded[k]; });
    gpu.sync_block();
    for_each_unit(false,
                  [&](unsigned, view_place place, Unit& cell) { gpu.store(place.dst, cell); });
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const tiled_arguments& arguments, thread_place me) {
  with_unit(arguments.unit_bytes,
            [&](auto sample) { copy_tiles<decltype(sample)>(gpu, arguments, me); });
}

}  // namespace streamcopy::kernels
