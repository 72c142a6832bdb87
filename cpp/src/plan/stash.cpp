#include "plan/stash.hpp"

#include <numeric>

namespace streamcopy::detail {

std::vector<source_range> compressible_ranges(std::span<const view> srcs) {
  constexpr std::size_t least_bytes = 64 * kib;
  std::vector<source_range> ranges;
  for (std::size_t i = 0; i < srcs.size(); ++i) {
    const cast_type type = srcs[i].cast_as;
    const std::size_t nbytes = srcs[i].nbytes();
    if (nbytes < least_bytes || (type != cast_type::bfloat16 && type != cast_type::float32))
      continue;
    const std::size_t value_bytes = type == cast_type::float32 ? 4 : 2;
    ranges.push_back(
        {i, 0, nbytes - (nbytes % (value_bytes * kernels::values_a_tile)), value_bytes});
  }
  return ranges;
}

std::vector<codec_chunk> cut_into_chunks(std::span<const source_range> ranges) {
  std::vector<codec_chunk> chunks;
  std::size_t room = 0;
  for (source_range left : ranges) {
    const std::size_t block_bytes =
        left.value_bytes * kernels::values_a_tile * kernels::tiles_a_block;
    while (left.nbytes > 0) {
      if (room < block_bytes ||
          chunks.back().ranges.size() == kernels::codec_arguments::most_segments) {
        chunks.emplace_back();
        room = codec_chunk_bytes;
      }
      source_range& taken = chunks.back().ranges.emplace_back(left);
      taken.nbytes = std::min(left.nbytes, room - (room % block_bytes));
      chunks.back().blocks += taken.blocks();
      room -= taken.nbytes;
      left.begin += taken.nbytes;
      left.nbytes -= taken.nbytes;
    }
  }
  return chunks;
}

stash_layout lay_out_stash(std::span<const view> srcs, std::span<const source_range> measured,
                           std::span<const unsigned> block_bytes) {
  std::vector<source_range> shrinking;
  std::vector<unsigned> sizes;
  std::vector<std::size_t> coded_bytes(srcs.size());
  for (const source_range& each : measured) {
    const auto its_own = block_bytes.first(each.blocks());
    block_bytes = block_bytes.subspan(its_own.size());
    const auto shrunk = std::accumulate(its_own.begin(), its_own.end(), std::size_t{});
    if (shrunk > each.nbytes - (each.nbytes / 32)) continue;
    shrinking.push_back(each);
    sizes.insert(sizes.end(), its_own.begin(), its_own.end());
    coded_bytes[each.source] = each.nbytes;
  }

  stash_layout made{.chunks = cut_into_chunks(shrinking)};
  const auto reserve = [&](std::size_t nbytes) {
    // A large copy is quicker if it is aligned, and a small one should waste nothing.
    const std::size_t offset = round_up(made.nbytes, nbytes >= 32 * kib ? 256 : 1);
    made.nbytes = offset + nbytes;
    return offset;
  };
  for (std::size_t i = 0; i < srcs.size(); ++i) {
    const std::size_t left = made.source_bytes.emplace_back(srcs[i].nbytes()) - coded_bytes[i];
    if (left > 0) made.raw.push_back({{i, coded_bytes[i], left}, reserve(left)});
  }
  for (auto size = sizes.begin(); codec_chunk& each : made.chunks) {
    auto& offsets = each.block_offsets;
    offsets.push_back(static_cast<unsigned>(round_up((each.blocks + 1) * sizeof(unsigned), 16)));
    while (offsets.size() <= each.blocks) offsets.push_back(offsets.back() + *size++);
    each.offset = reserve(each.nbytes());
  }
  return made;
}

}  // namespace streamcopy::detail
