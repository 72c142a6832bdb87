#include "pieces/packing.hpp"

#include "staging/host_copy.hpp"

#include <algorithm>

namespace streamcopy::detail {

packed_pieces::packed_pieces(std::span<const located_piece> pieces, path direction,
                             const batch_options& options)
    : upload_{direction == path::upload}, wish_{options.kernel} {
  for (const auto& each : pieces) total_bytes_ += each.what.nbytes;
  const std::size_t room = chunk_bytes_for(total_bytes_);
  slots_.reserve(pieces.size());
  std::uintptr_t previous_end = 0;
  for (located_piece rest : pieces) {
    while (rest.what.nbytes > 0) {
      const std::uintptr_t on_device = address_of(upload_ ? rest.what.dst : rest.what.src);
      const std::size_t gap = on_device - previous_end;
      std::size_t padding = upload_ && options.padded_destinations && gap < 256 ? gap : 0;
      std::size_t offset = chunks_.empty() ? room : chunks_.back().nbytes + padding;
      offset += (on_device - offset) % 16;  // The same alignment on both sides, for the kernel.
      if (offset >= room) {
        chunks_.push_back({slots_.size(), 0, 0});
        offset = on_device % 16;
        padding = 0;
      }
      const std::size_t nbytes = std::min(rest.what.nbytes, room - offset);
      slots_.push_back(
          {{{rest.what.dst, rest.what.src, nbytes}, rest.dst, rest.src}, offset, padding});
      ++chunks_.back().count;
      chunks_.back().nbytes = offset + nbytes;
      previous_end = on_device + nbytes;
      rest.what = {static_cast<std::byte*>(rest.what.dst) + nbytes,
                   static_cast<const std::byte*>(rest.what.src) + nbytes,
                   rest.what.nbytes - nbytes};
    }
  }
}

task_group packed_pieces::start_host_side(std::size_t chunk, std::byte* block,
                                          cache_use how) const {
  std::vector<piece> copies;
  copies.reserve(chunks_[chunk].count);
  for (const auto& [where, offset, padding] : slots_of(chunk)) {
    copies.push_back(upload_ ? piece{block + offset, where.what.src, where.what.nbytes}
                             : piece{where.what.dst, block + offset, where.what.nbytes});
  }
  return start_host_copy(std::move(copies), how);
}

direct_batch packed_pieces::device_side(std::size_t chunk, std::byte* block,
                                        const memory_facts& block_facts, int device) const {
  direct_batch batch{device};
  for (const auto& [where, offset, padding] : slots_of(chunk)) {
    auto* staged = reinterpret_cast<std::byte*>(address_of(block) + offset - padding);
    if (upload_) {
      auto* dst = static_cast<std::byte*>(where.what.dst) - padding;
      batch.add({{dst, staged, where.what.nbytes + padding}, where.dst, &block_facts});
    } else {
      batch.add({{staged, where.what.src, where.what.nbytes}, &block_facts, where.src});
    }
  }
  return batch;
}

void packed_pieces::queue_device_side(guard& call, std::size_t chunk,
                                      const staging_block& block) const {
  queue_direct(call, device_side(chunk, block.data.get(), block.facts(), call.stream().device()),
               wish_);
}

}  // namespace streamcopy::detail
