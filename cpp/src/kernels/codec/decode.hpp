#pragma once

#include "kernels/codec/format.hpp"

namespace streamcopy::kernels {

/// With every exponent zero.
template <class Gpu>
STREAMCOPY_DEVICE lane_values load_mantissas(Gpu& gpu, const codec_place& place, u64 block) {
  lane_values values;
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < 2; ++i) {
    const quad bytes = gpu.load_once(block + place.coded_quad(i));
    STREAMCOPY_UNROLL
    for (unsigned j = 0; j < 4; ++j) {
      const unsigned word = bytes.words[j];
      values.pair((8 * i) + (2 * j)) = (word & 0x007f007fU) | (word << 8 & 0x80008000U);
      values.pair((8 * i) + (2 * j) + 1) = (word >> 8 & 0x007f007fU) | (word & 0x80008000U);
    }
  }
  return values;
}

template <class Gpu>
STREAMCOPY_DEVICE void add_exponents(Gpu& gpu, const codec_place& place, lane_values& values,
                                     u64 block) {
  const auto header = gpu.template load<unsigned>(block + (place.tile * sizeof(unsigned)));
  unsigned bits[3];
  STREAMCOPY_UNROLL
  for (unsigned bit = 0; bit < 3; ++bit) {
    bits[bit] = gpu.template load<unsigned>(block + place.code_word(bit));
  }
  const unsigned escaped = bits[0] & bits[1] & bits[2];
  u64 next = block + (header >> 8) + gpu.sum_of_earlier_lanes(gpu.count_bits(escaped));
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < values_a_lane; ++i) {
    const unsigned code = (bits[0] >> i & 1U) | (bits[1] >> i & 1U) << 1 | (bits[2] >> i & 1U) << 2;
    const unsigned exponent =
        code == escape_code ? gpu.template load<unsigned char>(next++) : (header & 0xffU) + code;
    values.pair(i / 2) |= exponent << (7 + (i % 2 * 16));
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void store_float32(Gpu& gpu, const codec_place& place, unsigned group, quad upper,
                                     quad lower) {
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < 2; ++i) {
    quad four;
    STREAMCOPY_UNROLL
    for (unsigned j = 0; j < 4; j += 2) {
      const unsigned pair = (2 * i) + (j / 2);
      four.words[j] = upper.words[pair] << 16 | (lower.words[pair] & 0xffffU);
      four.words[j + 1] = (upper.words[pair] & 0xffff0000U) | lower.words[pair] >> 16;
    }
    gpu.store(place.array + place.raw_quad((2 * group) + i), four);
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const decode_arguments& arguments, thread_place me) {
  const codec_place place{arguments, me};
  if (!place.has_values()) return;
  const u64 entry = arguments.chunk + (me.block() * sizeof(unsigned));
  const auto offset = gpu.template load<unsigned>(entry);
  const u64 block = arguments.chunk + offset;
  if (gpu.template load<unsigned>(entry + sizeof offset) - offset == place.raw_bytes()) {
    copy_raw_tile(gpu, place, place.array, block);
    return;
  }
  lane_values values = load_mantissas(gpu, place, block);
  add_exponents(gpu, place, values, block);
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < 4; ++i) {
    if (place.is_float32()) {
      store_float32(gpu, place, i, values.quads[i], gpu.load_once(block + place.coded_quad(2 + i)));
    } else {
      gpu.store(place.array + place.raw_quad(i), values.quads[i]);
    }
  }
}

}  // namespace streamcopy::kernels
