#pragma once

#include "support/memory_facts.hpp"

#include <streamcopy/batch.hpp>
#include <streamcopy/detail/inline_vector.hpp>

namespace streamcopy::detail {

using row_numbers = inline_vector<std::uint64_t, 256>;

/// Which of one side's rows a call takes, and in what order.
struct row_selection {
  std::size_t rows{};  ///< How many the side has.
  std::size_t count{};
  bool has_index{};
  std::optional<row_index> on_device{};
  memory_facts index_memory{};
  row_numbers numbers{};  ///< A host index, checked.

  [[nodiscard]] std::uint64_t row(std::size_t position) const noexcept {
    return numbers.empty() ? position : numbers[position];
  }
};

/// Reads an index in host memory. A negative entry comes out above any row count.
[[nodiscard]] row_numbers read_rows(const row_index& index);

/// Throws `std::out_of_range` for an entry that is not below `count`. `side` is `dst` or `src`.
void check_range(const row_numbers& numbers, bool is_signed, std::size_t count, const char* side);

/// Throws if a destination row, all of which are below `count`, appears twice.
void check_distinct(const row_numbers& numbers, std::size_t count);

}  // namespace streamcopy::detail
