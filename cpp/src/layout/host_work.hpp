#pragma once

#include "layout/layout.hpp"

#include <streamcopy/batch.hpp>

#include <variant>

namespace streamcopy::detail {

/// Some of a call's rows in host memory. In a staging block they lie end to end.
struct host_rows {
  std::byte* data;
  std::ptrdiff_t pitch_bytes;
  std::span<const std::uint64_t> numbers;  ///< Of the whole call. Empty for rows 0, 1, 2...
  std::size_t first;
  std::size_t count;
  std::size_t row_bytes;
};

/// A copy that the host makes. On a staged side, its addresses are offsets in the staging block.
using host_work = std::variant<layout, std::vector<piece>, host_rows>;

/// The part of a call that passes through one staging block.
struct staged_chunk {
  host_work host_side;
  std::size_t nbytes{};
  std::size_t first_step{};  ///< The plan's steps between the block and the device.
  std::size_t end_step{};
  bool by_kernel{};  ///< A kernel reads or writes the block itself.
};

}  // namespace streamcopy::detail
