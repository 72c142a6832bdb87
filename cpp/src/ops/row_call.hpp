#pragma once

#include "ops/batch.hpp"
#include "ops/execute.hpp"
#include "ops/row_operand.hpp"
#include "support/waiting.hpp"

#include <unordered_set>

namespace streamcopy::detail {

/// A `copy_rows` whose operands have been checked. It chooses between rows and pieces.
struct row_call {
  row_operand dst;
  row_operand src;
  std::size_t row_bytes;
  const stream_scope& stream;
  batch_options& options;
  call_facts facts;
  std::vector<buffer_use> uses;
  /// If there are any, they say where the rows are, and `dst` and `src` only which.
  std::vector<layer_group> groups{};

  [[nodiscard]] transfer run();

  /// Brings device indices to the host, which waits for the stream. `why` starts the error under
  /// capture.
  void read_indices_on_host(const char* why);

  /// Calls `visit(position)`, and treats what came from a device index as the kernel would.
  /// Returns what reports one that is out of range.
  template <class Visit>
  std::shared_ptr<const late_error> for_each_position(Visit visit) const {
    const bool may_repeat = dst.device_index && options.explain_only == nullptr;
    std::unordered_set<std::uint64_t> written;
    std::uint64_t bad_position = 0;
    long_loop loop;
    for (std::size_t i = 0; i < dst.selected(); ++i, loop.step()) {
      if (dst.row(i) >= dst.given.count || src.row(i) >= src.given.count) {
        bad_position = i + 1;
      } else if (!may_repeat || written.insert(dst.row(i)).second) {
        visit(i);
      }
    }
    return bad_position != 0 ? report_bad_index(std::make_shared<std::uint64_t>(bad_position))
                             : nullptr;
  }

 private:
  [[nodiscard]] indexed_rows job() const;
  [[nodiscard]] transfer run(const request& asked);
  [[nodiscard]] transfer run_as_pieces();
  [[nodiscard]] transfer run_as_rows(indexed_rows rows);
  [[nodiscard]] transfer run_with_host_indices();
  [[nodiscard]] transfer run_with_device_index();
};

}  // namespace streamcopy::detail
