#pragma once

#include "kernels/basics.hpp"

// The compressed form of bfloat16 and float32 values. It never leaves the process, so it has no
// version.
//
// A tile is 1,024 values, and a warp codes it. Each exponent becomes 3 bits: its place in a window
// of seven exponents, or 7 for an escape, which is a further byte. A tile has:
//   - a byte for each value, with the sign and the first 7 bits of the mantissa;
//   - for float32, the other 16 bits;
//   - three words for each lane, each with one bit of the codes of that lane's 32 values.
//
// A block is up to 16 tiles, and stands alone. It has a word for each tile, with the window and the
// place of its escapes; then the tiles; and then the escapes, lane by lane. If that is no shorter,
// the block is just its raw bytes.
//
// A chunk crosses the link in one copy. It has the offset of each block and of its end, and then
// the blocks.
namespace streamcopy::kernels {

constexpr unsigned values_a_lane = 32;
constexpr unsigned values_a_tile = values_a_lane * warp_size;
constexpr unsigned tiles_a_block = warps_in_a_block;
constexpr unsigned escape_code = 7;  // And the number of exponents in a window.
constexpr unsigned block_header_bytes = tiles_a_block * sizeof(unsigned);
constexpr unsigned code_bytes_a_tile = 3 * warp_size * sizeof(unsigned);

/// Whole tiles of one array, in device memory and aligned to 16 bytes.
struct codec_segment {
  u64 address;  ///< Zero leaves it out.
  unsigned tiles;
  unsigned short first_block;
  unsigned char value_bytes;
};

/// A launch has a block of threads for each block of one chunk.
struct codec_arguments {
  static constexpr unsigned most_segments = 48;

  u64 chunk;
  u64 table;  ///< A word for each block: `measure` writes its size, and `encode` reads its offset.
  u64 segment_count;
  codec_segment segments[most_segments];
};

struct measure_arguments : codec_arguments {};
struct encode_arguments : codec_arguments {};
struct decode_arguments : codec_arguments {};

/// Where one thread's values are, in the array and in its block.
struct codec_place {
  unsigned lane;
  unsigned tile;
  unsigned tiles;  ///< Of its block. Zero if that is left out.
  unsigned value_bytes;
  u64 array;  ///< The start of its block's values.

  STREAMCOPY_DEVICE codec_place(const codec_arguments& arguments, thread_place me)
      : lane{me.in_block() % warp_size}, tile{me.in_block() / warp_size} {
    unsigned i = 0;
    while (i + 1 < arguments.segment_count && arguments.segments[i + 1].first_block <= me.block()) {
      ++i;
    }
    const codec_segment segment = arguments.segments[i];
    const auto first_tile = static_cast<unsigned>(me.block() - segment.first_block) * tiles_a_block;
    tiles = segment.address != 0 ? least(segment.tiles - first_tile, tiles_a_block) : 0;
    value_bytes = segment.value_bytes;
    array = segment.address + (u64{first_tile} * values_a_tile * value_bytes);
  }

  [[nodiscard]] STREAMCOPY_DEVICE bool has_values() const { return tile < tiles; }
  [[nodiscard]] STREAMCOPY_DEVICE bool is_float32() const { return value_bytes == 4; }

  [[nodiscard]] STREAMCOPY_DEVICE unsigned raw_bytes() const {
    return tiles * values_a_tile * value_bytes;
  }

  /// A lane has every 32nd quad of its tile, so that a warp's accesses are contiguous.
  [[nodiscard]] STREAMCOPY_DEVICE unsigned quad_at(unsigned number) const {
    return ((number * warp_size) + lane) * sizeof(quad);
  }

  /// These two are offsets among the block's raw bytes, and in its compressed form.
  [[nodiscard]] STREAMCOPY_DEVICE unsigned raw_quad(unsigned number) const {
    return (tile * values_a_tile * value_bytes) + quad_at(number);
  }
  [[nodiscard]] STREAMCOPY_DEVICE unsigned coded_quad(unsigned number) const {
    return start_of(tile) + quad_at(number);
  }

  [[nodiscard]] STREAMCOPY_DEVICE unsigned code_word(unsigned bit) const {
    return start_of(tile + 1) - code_bytes_a_tile + (((bit * warp_size) + lane) * sizeof(unsigned));
  }

  [[nodiscard]] STREAMCOPY_DEVICE unsigned first_escape() const { return start_of(tiles); }

 private:
  [[nodiscard]] STREAMCOPY_DEVICE unsigned start_of(unsigned which) const {
    return block_header_bytes + (which * ((values_a_tile * (value_bytes - 1)) + code_bytes_a_tile));
  }
};

/// The first 16 bits of a lane's values, two in a word. They are a bfloat16.
struct lane_values {
  quad quads[4];

  [[nodiscard]] STREAMCOPY_DEVICE unsigned& pair(unsigned i) { return quads[i / 4].words[i % 4]; }

  [[nodiscard]] STREAMCOPY_DEVICE unsigned exponent(unsigned i) const {
    return quads[i / 8].words[i / 2 % 4] >> (7 + (i % 2 * 16)) & 0xffU;
  }
};

template <class Gpu>
STREAMCOPY_DEVICE void copy_raw_tile(Gpu& gpu, const codec_place& place, u64 dst, u64 src) {
  for (unsigned i = 0; i < 2 * place.value_bytes; ++i) {
    gpu.store(dst + place.raw_quad(i), gpu.load_once(src + place.raw_quad(i)));
  }
}

}  // namespace streamcopy::kernels
