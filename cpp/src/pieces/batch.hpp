#pragma once

#include "layout/overlap.hpp"
#include "pieces/routes.hpp"

namespace streamcopy::detail {

/// Sorts a call's pieces by path, then queues them under one guard.
class batch_call : immovable {
 public:
  batch_call(const stream_scope& stream, batch_options& options, std::size_t expected_pieces);

  /// Throws, naming the piece, if it cannot be copied the way that was asked for.
  [[gnu::always_inline]] void add(const located_piece& next, const operand_name& dst,
                                  const operand_name& src) {
    total_bytes_ += next.what.nbytes;
    if (direct_.same_memory_as_last(next)) {  // All that `sort_in` decides would be the same.
      direct_.add(next);
    } else {
      sort_in(next, dst, src);
    }
  }

  transfer run(const char* trace_name);

 private:
  void sort_in(located_piece next, operand_name dst, operand_name src);

  const stream_scope& stream_;
  batch_options& options_;
  int device_;
  std::size_t total_bytes_{};
  direct_batch direct_;
  std::vector<located_piece> uploads_;
  std::vector<located_piece> downloads_;
  std::vector<piece> on_host_;
};

}  // namespace streamcopy::detail
