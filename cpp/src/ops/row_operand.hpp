#pragma once

#include "layout/layout.hpp"
#include "ops/call.hpp"
#include "plan/request.hpp"
#include "plan/row_numbers.hpp"

namespace streamcopy::detail {

/// One side of a call on rows, checked as far as the host can see it.
struct row_operand {
  rows given;
  byte_range bounds{};
  memory_facts memory{};
  std::optional<memory_facts> device_index{};
  row_numbers numbers{};  ///< Empty without an index, and while it is on the device.

  row_operand(const rows& operand, std::size_t row_bytes, side which, const stream_scope& stream);

  [[nodiscard]] std::size_t selected() const {
    return given.index ? given.index->count : given.count;
  }
  [[nodiscard]] std::uint64_t row(std::size_t position) const {
    return numbers.empty() ? position : numbers[position];
  }
  [[nodiscard]] std::byte* address(std::size_t position) const {
    return static_cast<std::byte*>(given.data) +
           (static_cast<std::ptrdiff_t>(row(position)) * given.pitch_bytes);
  }
  [[nodiscard]] buffer_use index_use() const {
    return {given.index ? given.index->within.state : nullptr, access::read};
  }
  [[nodiscard]] indexed_rows::operand for_kernel() const {
    return {given, memory, device_index, numbers};
  }

  /// All its rows, whatever the index selects.
  [[nodiscard]] view whole(std::size_t row_bytes) const;
  [[nodiscard]] view index_view() const;
};

/// Throws unless both select equally many rows, and each row of `dst` has its own memory.
void check_pairing(const row_operand& dst, const row_operand& src, std::size_t row_bytes);

/// Throws unless each part is non-empty and lies within `nbytes`.
void check_parts(std::span<const row_part> parts, std::size_t nbytes);

[[noreturn]] void refuse_dependent_rows(std::uint64_t src_row, std::uint64_t dst_row);

}  // namespace streamcopy::detail
