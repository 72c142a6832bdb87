#pragma once

#include <streamcopy/batch.hpp>

#include <cstdint>
#include <span>
#include <vector>

namespace streamcopy::detail {

using row_numbers = std::vector<std::uint64_t>;

/// Reads an index in host memory. A negative entry comes out above any row count.
[[nodiscard]] row_numbers read_rows(const row_index& index);

/// Throws `std::out_of_range` for an entry that is not below `count`. `side` is `dst` or `src`.
void check_range(const row_numbers& numbers, bool is_signed, std::size_t count, const char* side);

/// Throws if a destination row, all of which are below `count`, appears twice.
void check_distinct(const row_numbers& numbers, std::size_t count);

}  // namespace streamcopy::detail
