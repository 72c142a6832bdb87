#pragma once

#include "kernels/codec/format.hpp"
#include "support/basics.hpp"

#include <streamcopy/view.hpp>

#include <span>
#include <vector>

// Where a stash keeps each byte of its sources.
namespace streamcopy::detail {

/// The most raw bytes in a chunk.
inline constexpr std::size_t codec_chunk_bytes = 32 * mib;

/// Some of a source's bytes, which are counted in row-major order.
struct source_range {
  std::size_t source;
  std::size_t begin;
  std::size_t nbytes;
  std::size_t value_bytes{};  ///< For one that is compressed.

  [[nodiscard]] constexpr std::size_t tiles() const noexcept {
    return nbytes / value_bytes / kernels::values_a_tile;
  }
  [[nodiscard]] constexpr std::size_t blocks() const noexcept {
    return divide_up(tiles(), kernels::tiles_a_block);
  }
};

/// The ranges that one launch codes.
struct codec_chunk {
  std::vector<source_range> ranges;
  std::size_t blocks{};
  std::vector<unsigned> block_offsets;  ///< In the chunk. The last is its size.
  std::size_t offset{};                 ///< In the stash.

  [[nodiscard]] std::size_t nbytes() const noexcept { return block_offsets.back(); }
};

struct stash_layout {
  struct raw_range : source_range {
    std::size_t offset;
  };

  std::vector<std::size_t> source_bytes;
  std::vector<raw_range> raw;  ///< They come before the chunks.
  std::vector<codec_chunk> chunks;
  std::size_t nbytes{};
};

/// The whole tiles of each source that is of a type and size to compress.
[[nodiscard]] std::vector<source_range> compressible_ranges(std::span<const view> srcs);

/// The chunks have the ranges' blocks in order, and no offsets yet.
[[nodiscard]] std::vector<codec_chunk> cut_into_chunks(std::span<const source_range> ranges);

/// `block_bytes` has the compressed size of each block of `measured`. A source that hardly shrinks
/// is kept raw, which spares it the kernels.
[[nodiscard]] stash_layout lay_out_stash(std::span<const view> srcs,
                                         std::span<const source_range> measured,
                                         std::span<const unsigned> block_bytes);

}  // namespace streamcopy::detail
