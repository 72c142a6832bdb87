#pragma once

#include "plan/path.hpp"
#include "plan/pieces.hpp"

namespace streamcopy::detail {

/// Pieces whose host sides share staging chunks, and the route of each chunk.
class packing {
 public:
  struct chunk {
    std::size_t first;
    std::size_t count;
    std::size_t nbytes;
    plan route{};
  };

  packing() = default;

  /// `padded` allows gaps of under 256 bytes between an upload's destinations to be overwritten.
  packing(std::span<const located_piece> pieces, path direction, bool padded, kernel_use wish,
          const call_facts& facts);

  [[nodiscard]] std::size_t nbytes() const noexcept { return total_bytes_; }
  [[nodiscard]] const std::vector<chunk>& chunks() const noexcept { return chunks_; }

  /// What travels between the caller's memory and a chunk's block.
  [[nodiscard]] std::vector<piece> host_side(const chunk& part, std::byte* block) const;

  /// What travels between the block and the device.
  [[nodiscard]] direct_batch device_side(const chunk& part, std::byte* block,
                                         const memory_facts& block_facts, int device) const;

 private:
  struct slot {
    located_piece where;
    std::uint32_t offset;   // In the block.
    std::uint32_t padding;  // Bytes before it that travel too, to join it to its neighbour.
  };

  [[nodiscard]] std::span<const slot> slots_of(const chunk& part) const {
    return std::span{slots_}.subspan(part.first, part.count);
  }
  [[nodiscard]] batch_shape shape_of(const chunk& part, int device) const;

  bool upload_{};
  std::size_t total_bytes_{};
  std::vector<slot> slots_;
  std::vector<chunk> chunks_;
};

}  // namespace streamcopy::detail
