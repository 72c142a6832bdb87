#pragma once

#include "kernels/codec/format.hpp"

namespace streamcopy::kernels {

/// Eight float32 values' upper or lower 16 bits.
template <class Gpu>
STREAMCOPY_DEVICE quad load_halves(Gpu& gpu, const codec_place& place, unsigned group,
                                   unsigned shift) {
  quad halves;
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < 2; ++i) {
    const quad four = gpu.template load<quad>(place.array + place.raw_quad((2 * group) + i));
    STREAMCOPY_UNROLL
    for (unsigned j = 0; j < 4; j += 2) {
      halves.words[(2 * i) + (j / 2)] =
          (four.words[j] >> shift & 0xffffU) | (four.words[j + 1] >> shift << 16);
    }
  }
  return halves;
}

/// What a block's threads have found out, before any of them writes.
struct block_survey {
  lane_values values;
  unsigned window;          ///< The tile's first exponent with a code.
  unsigned escapes_before;  ///< In earlier tiles.
  unsigned nbytes;
};

/// All of a block's threads call it.
template <class Gpu>
STREAMCOPY_DEVICE block_survey survey(Gpu& gpu, const codec_place& place) {
  constexpr unsigned exponents = 256;
  struct tallies {
    unsigned counts[tiles_a_block][exponents];
    unsigned escapes[tiles_a_block];
  };
  auto& shared = gpu.template shared<tallies>();
  block_survey found{};
  if (place.has_values()) {
    auto& counts = shared.counts[place.tile];
    STREAMCOPY_UNROLL
    for (unsigned i = 0; i < 4; ++i) {
      found.values.quads[i] = place.is_float32()
                                  ? load_halves(gpu, place, i, 16)
                                  : gpu.template load<quad>(place.array + place.raw_quad(i));
    }
    for (unsigned i = place.lane; i < exponents; i += warp_size) counts[i] = 0;
    gpu.sync_warp();
    STREAMCOPY_UNROLL
    for (unsigned i = 0; i < values_a_lane; ++i) gpu.increment(counts[found.values.exponent(i)]);
    gpu.sync_warp();
    unsigned best = 0;  // The values in a window, above its first exponent.
    for (unsigned first = place.lane; first + escape_code <= exponents; first += warp_size) {
      unsigned within = 0;
      for (unsigned i = 0; i < escape_code; ++i) within += counts[first + i];
      if ((within << 8 | first) > best) best = within << 8 | first;
    }
    best = gpu.greatest_in_warp(best);
    found.window = best & 0xffU;
    if (place.lane == 0) shared.escapes[place.tile] = values_a_tile - (best >> 8);
  }
  gpu.sync_block();
  unsigned escapes = 0;
  for (unsigned i = 0; i < place.tiles; ++i) {
    if (i == place.tile) found.escapes_before = escapes;
    escapes += shared.escapes[i];
  }
  found.nbytes = least((place.first_escape() + escapes + 15) / 16 * 16, place.raw_bytes());
  return found;
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const measure_arguments& arguments, thread_place me) {
  const unsigned nbytes = survey(gpu, codec_place{arguments, me}).nbytes;
  if (me.in_block() == 0) gpu.store(arguments.table + (me.block() * sizeof(unsigned)), nbytes);
}

template <class Gpu>
STREAMCOPY_DEVICE void store_mantissas(Gpu& gpu, const codec_place& place, lane_values& values,
                                       u64 block) {
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < 2; ++i) {
    quad bytes;
    STREAMCOPY_UNROLL
    for (unsigned j = 0; j < 4; ++j) {
      const unsigned one = values.pair((8 * i) + (2 * j));
      const unsigned other = values.pair((8 * i) + (2 * j) + 1);
      bytes.words[j] = (one & 0x007f007fU) | (one >> 8 & 0x00800080U) | (other << 8 & 0x7f007f00U) |
                       (other & 0x80008000U);
    }
    gpu.store(block + place.coded_quad(i), bytes);
  }
  for (unsigned i = 0; place.is_float32() && i < 4; ++i) {
    gpu.store(block + place.coded_quad(2 + i), load_halves(gpu, place, i, 0));
  }
}

/// Without `escapes`, an exponent outside the window is lost.
template <class Gpu>
STREAMCOPY_DEVICE void store_exponents(Gpu& gpu, const codec_place& place,
                                       const block_survey& found, u64 block, bool escapes) {
  unsigned bits[3]{};
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < values_a_lane; ++i) {
    const unsigned code = least(found.values.exponent(i) - found.window, escape_code - !escapes);
    STREAMCOPY_UNROLL
    for (unsigned bit = 0; bit < 3; ++bit) bits[bit] |= (code >> bit & 1U) << i;
  }
  STREAMCOPY_UNROLL
  for (unsigned bit = 0; bit < 3; ++bit) gpu.store(block + place.code_word(bit), bits[bit]);
  const unsigned first = place.first_escape() + found.escapes_before;
  if (place.lane == 0) gpu.store(block + (place.tile * sizeof first), first << 8 | found.window);
  const unsigned escaped = bits[0] & bits[1] & bits[2];
  u64 next = block + first + gpu.sum_of_earlier_lanes(gpu.count_bits(escaped));
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < values_a_lane; ++i) {
    if ((escaped >> i & 1U) == 0) continue;
    gpu.store(next++, static_cast<unsigned char>(found.values.exponent(i)));
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const encode_arguments& arguments, thread_place me) {
  struct bounds {
    unsigned words[2];
  };
  auto& offsets = gpu.template shared<bounds>().words;
  if (me.in_block() < 2) {  // The table is across the link, so the other threads do not read it.
    const u64 at = (me.block() + me.in_block()) * sizeof(unsigned);
    offsets[me.in_block()] = gpu.template load<unsigned>(arguments.table + at);
    if (me.in_block() == 0 || me.block() + 1 == me.blocks()) {
      gpu.store(arguments.chunk + at, offsets[me.in_block()]);
    }
  }
  const codec_place place{arguments, me};
  block_survey found = survey(gpu, place);
  if (!place.has_values()) return;
  const u64 block = arguments.chunk + offsets[0];
  const unsigned room = offsets[1] - offsets[0];
  if (room == place.raw_bytes()) {
    copy_raw_tile(gpu, place, block, place.array);
    return;
  }
  store_mantissas(gpu, place, found.values, block);
  // They fit unless a race in the program has changed the values since they were measured.
  store_exponents(gpu, place, found, block, found.nbytes <= room);
}

}  // namespace streamcopy::kernels
