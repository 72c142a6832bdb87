#pragma once

#include "pieces/routes.hpp"
#include "routing/path.hpp"
#include "staging/pipeline.hpp"

namespace streamcopy::detail {

/// Pieces whose host sides share staging chunks.
class packed_pieces final : public staged_work {
 public:
  packed_pieces(std::span<const located_piece> pieces, path direction,
                const batch_options& options);

  [[nodiscard]] std::size_t nbytes() const override { return total_bytes_; }
  [[nodiscard]] std::size_t chunks() const override { return chunks_.size(); }
  [[nodiscard]] std::size_t block_bytes(std::size_t chunk) const override {
    return chunks_[chunk].nbytes;
  }
  [[nodiscard]] task_group start_host_side(std::size_t chunk, std::byte* block,
                                           cache_use how) const override;
  void queue_device_side(guard& call, std::size_t chunk, const staging_block& block) const override;

  /// What travels between a chunk's block and the device.
  [[nodiscard]] direct_batch device_side(std::size_t chunk, std::byte* block,
                                         const memory_facts& block_facts, int device) const;

 private:
  struct slot {
    located_piece where;
    std::size_t offset;   // In the block.
    std::size_t padding;  // Bytes before it that travel too, to join it to its neighbour.
  };
  struct chunk_span {
    std::size_t first;
    std::size_t count;
    std::size_t nbytes;
  };

  [[nodiscard]] std::span<const slot> slots_of(std::size_t chunk) const {
    return std::span{slots_}.subspan(chunks_[chunk].first, chunks_[chunk].count);
  }

  bool upload_;
  kernel_use wish_;
  std::size_t total_bytes_{};
  std::vector<slot> slots_;
  std::vector<chunk_span> chunks_;
};

}  // namespace streamcopy::detail
