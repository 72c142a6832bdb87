#include "plan/packing.hpp"

#include "support/waiting.hpp"

#include <algorithm>

namespace streamcopy::detail {

packing::packing(std::span<const located_piece> pieces, path direction, bool padded,
                 kernel_use wish, const call_facts& facts)
    : upload_{direction == path::upload} {
  long_loop loop;
  for (const auto& each : pieces) {
    loop.step();
    total_bytes_ += each.what.nbytes;
  }
  if (pieces.empty()) return;
  constexpr std::size_t most_pieces_a_chunk = 32768;  // So that no step of a call takes long.
  const std::size_t room = facts.chunk_bytes_for(total_bytes_);
  // With room for a piece that is cut at the end of each chunk.
  reserve_table(slots_, pieces.size() + ((total_bytes_ + (256 * pieces.size())) / room) + 1);
  std::uintptr_t previous_end = 0;
  for (located_piece rest : pieces) {
    loop.step();
    while (rest.what.nbytes > 0) {
      const std::uintptr_t on_device = address_of(upload_ ? rest.what.dst : rest.what.src);
      const std::size_t gap = on_device - previous_end;
      std::size_t padding = upload_ && padded && gap < 256 ? gap : 0;
      std::size_t offset = chunks_.empty() ? room : chunks_.back().nbytes + padding;
      offset += (on_device - offset) % 16;  // The same alignment on both sides, for the kernel.
      if (offset >= room || chunks_.back().count == most_pieces_a_chunk) {
        chunks_.push_back({slots_.size(), 0, 0});
        offset = on_device % 16;
        padding = 0;
      }
      const std::size_t nbytes = std::min(rest.what.nbytes, room - offset);
      slots_.push_back({{{rest.what.dst, rest.what.src, nbytes}, rest.dst, rest.src},
                        static_cast<std::uint32_t>(offset),
                        static_cast<std::uint32_t>(padding)});
      ++chunks_.back().count;
      chunks_.back().nbytes = offset + nbytes;
      previous_end = on_device + nbytes;
      rest.what = {static_cast<std::byte*>(rest.what.dst) + nbytes,
                   static_cast<const std::byte*>(rest.what.src) + nbytes,
                   rest.what.nbytes - nbytes};
    }
  }
  interrupt_poll interrupt;
  for (chunk& each : chunks_) {
    if (each.first > 0) interrupt();
    each.route = plan_pieces(shape_of(each, facts.device), wish, facts);
  }
}

/// That of `device_side`, without building it.
batch_shape packing::shape_of(const chunk& part, int device) const {
  batch_shape shape;
  const memory_facts* last_memory = nullptr;
  std::uintptr_t last_end = 0;
  for (const auto& [where, offset, padding] : slots_of(part)) {
    const memory_facts* memory = upload_ ? where.dst : where.src;
    const std::uintptr_t begin = address_of(upload_ ? where.what.dst : where.what.src) - padding;
    if (memory != last_memory) {
      shape.add_memory(upload_ ? *memory : own_pinned_memory, upload_ ? own_pinned_memory : *memory,
                       device);
    }
    shape.count += memory != last_memory || begin != last_end ? 1 : 0;
    shape.total_bytes += where.what.nbytes + padding;
    if (shape.count == 1) shape.first_bytes = shape.total_bytes;
    last_memory = memory;
    last_end = begin + padding + where.what.nbytes;
  }
  return shape;
}

std::vector<piece> packing::host_side(const chunk& part, std::byte* block) const {
  std::vector<piece> copies;
  copies.reserve(part.count);
  for (const auto& [where, offset, padding] : slots_of(part)) {
    copies.push_back(upload_ ? piece{block + offset, where.what.src, where.what.nbytes}
                             : piece{where.what.dst, block + offset, where.what.nbytes});
  }
  return copies;
}

direct_batch packing::device_side(const chunk& part, std::byte* block,
                                  const memory_facts& block_facts, int device) const {
  direct_batch batch{device};
  for (const auto& [where, offset, padding] : slots_of(part)) {
    std::byte* staged = block + offset - padding;
    if (upload_) {
      auto* dst = static_cast<std::byte*>(where.what.dst) - padding;
      batch.add({{dst, staged, where.what.nbytes + padding}, where.dst, &block_facts});
    } else {
      batch.add({{staged, where.what.src, where.what.nbytes}, &block_facts, where.src});
    }
  }
  return batch;
}

}  // namespace streamcopy::detail
