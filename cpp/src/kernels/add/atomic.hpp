#pragma once

#include "kernels/indices.hpp"
#include "kernels/numbers.hpp"

// Adding rows by atomics. A team of up to 32 lanes takes a chunk of a row, a unit for each lane.
namespace streamcopy::kernels {

struct atomic_arguments {
  static constexpr unsigned in_flight = 4;  // Chunks that a team loads before it adds the first.

  row_pairs rows;
  u64 grouped;  // The address of a word that is set if the rows are grouped instead, or zero.
  u64 units;    // In a row.
  unsigned team_shift;
  number type;
  bool dst_aligned_to_16;

  template <class Gpu>
  STREAMCOPY_DEVICE bool stands_down(Gpu& gpu) const {
    return grouped != 0 && gpu.template load<unsigned>(grouped) != 0;
  }
};

struct add_scalars_arguments : atomic_arguments {};
struct add_vectors_arguments : atomic_arguments {};
struct add_in_bulk_arguments : atomic_arguments {};

template <class Unit>
struct loaded_unit {
  Unit value;
  u64 dst;         // Zero if there is nothing to add.
  u64 units_left;  // In its row, itself included.
};

/// Calls `add` with each batch of units. The lanes of a warp all call it equally often.
template <class Unit, class Gpu, class Load, class Add>
STREAMCOPY_DEVICE void for_each_batch(Gpu& gpu, const atomic_arguments& arguments, thread_place me,
                                      Load load, Add add) {
  constexpr unsigned in_flight = atomic_arguments::in_flight;
  const row_pairs& rows = arguments.rows;
  const unsigned shift = arguments.team_shift;
  const unsigned lane = me.in_block() % warp_size;
  const unsigned teams = warp_size >> shift;
  const u64 chunks = ((arguments.units - 1) >> shift) + 1;
  const u64 items = rows.count * chunks;
  const unsigned batch = teams * in_flight;
  u64 bad = 0;
  for (u64 first = me.index / warp_size * batch; first < items;
       first += me.total / warp_size * batch) {
    u64 to[in_flight];
    u64 from[in_flight];
    u64 unit[in_flight];
    const auto item = [&](unsigned k) { return first + (k * teams) + (lane >> shift); };
    STREAMCOPY_UNROLL
    for (unsigned k = 0; k < in_flight; ++k) {
      const u64 within = least(item(k), items - 1);
      to[k] = from[k] = chunks == 1 ? within : within / chunks;
      unit[k] = ((within - (to[k] * chunks)) << shift) + (lane & ((1U << shift) - 1));
    }
    look_up(gpu, rows.src, from);
    look_up(gpu, rows.dst, to);
    loaded_unit<Unit> found[in_flight] = {};
    STREAMCOPY_UNROLL
    for (unsigned k = 0; k < in_flight; ++k) {
      if (unit[k] < arguments.units && from[k] < rows.src.rows) {
        found[k].value = load(rows.src.address(from[k]) + (unit[k] * sizeof(Unit)));
      }
    }
    STREAMCOPY_UNROLL
    for (unsigned k = 0; k < in_flight; ++k) {
      if (item(k) >= items || unit[k] >= arguments.units) continue;
      if (to[k] < rows.dst.rows && from[k] < rows.src.rows) {
        found[k].dst = rows.dst.address(to[k]) + (unit[k] * sizeof(Unit));
        found[k].units_left = arguments.units - unit[k];
      } else {
        bad = item(k) + 1;
      }
    }
    add(found);
  }
  if (bad != 0) rows.report(gpu, ((bad - 1) / chunks) + 1);
}

/// A 16-bit atomic is a slow loop, so it is made one on a pair where `dst` has the other half.
/// That half gets negative zero, which changes no value.
template <class Element, class Gpu>
STREAMCOPY_DEVICE void add_scalar(Gpu& gpu, const atomic_arguments& arguments,
                                  const loaded_unit<Element>& one) {
  if constexpr (sizeof(Element) == 2) {
    const row_side& dst = arguments.rows.dst;
    const bool dense = dst.pitch_bytes == static_cast<i64>(2 * arguments.units);
    const bool upper = one.dst % 4 != 0;
    const bool at_edge = one.units_left == (upper ? arguments.units : 1);
    const u64 other_half = one.dst ^ 2;
    if (!at_edge || (dense && other_half >= dst.data && other_half < dst.address(dst.rows))) {
      const unsigned bits = one.value.bits;
      gpu.atomic_add_pair(one.dst & ~u64{3}, upper ? (bits << 16) | 0x8000U : 0x80000000U | bits,
                          one.value);
      return;
    }
  }
  gpu.atomic_add(one.dst, one.value);
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const add_scalars_arguments& arguments, thread_place me) {
  if (arguments.stands_down(gpu)) return;
  with_type(arguments.type, [&](auto sample) {
    using element = decltype(sample);
    for_each_batch<element>(
        gpu, arguments, me, [&](u64 address) { return gpu.template load<element>(address); },
        [&](const auto& batch) {
          STREAMCOPY_UNROLL
          for (const auto& each : batch) {
            if (each.dst != 0) add_scalar(gpu, arguments, each);
          }
        });
  });
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const add_vectors_arguments& arguments, thread_place me) {
  if (arguments.stands_down(gpu)) return;
  for_each_batch<quad>(
      gpu, arguments, me, [&](u64 address) { return gpu.load_once(address); },
      [&](const auto& batch) {
        with_vector_type(arguments.type, [&](auto sample) {
          STREAMCOPY_UNROLL
          for (const auto& each : batch) {
            if (each.dst == 0) continue;
            gpu.atomic_add_vector(each.dst, each.value, sample, arguments.dst_aligned_to_16);
          }
        });
      });
}

/// A chunk passes through shared memory, from where its team's first lane has it reduced.
template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const add_in_bulk_arguments& arguments, thread_place me) {
  if (arguments.stands_down(gpu)) return;
  constexpr unsigned in_flight = atomic_arguments::in_flight;
  struct alignas(128) stages {
    quad units[in_flight][block_size];
  };
  auto& staged = gpu.template shared<stages>().units;
  const unsigned team = 1U << arguments.team_shift;
  const unsigned mine = me.in_block();
  for_each_batch<quad>(
      gpu, arguments, me, [&](u64 address) { return gpu.load_once(address); },
      [&](const auto& batch) {
        gpu.await_bulk_reads();
        gpu.sync_warp();
        STREAMCOPY_UNROLL
        for (unsigned k = 0; k < in_flight; ++k) staged[k][mine] = batch[k].value;
        gpu.publish_to_bulk();
        gpu.sync_warp();
        with_vector_type(arguments.type, [&](auto sample) {
          STREAMCOPY_UNROLL
          for (unsigned k = 0; k < in_flight; ++k) {
            if (mine % team != 0 || batch[k].dst == 0) continue;
            const auto units = static_cast<unsigned>(least<u64>(batch[k].units_left, team));
            gpu.add_in_bulk(batch[k].dst, &staged[k][mine], units * 16, sample);
          }
        });
      });
  gpu.await_bulk_reads();
}

}  // namespace streamcopy::kernels
