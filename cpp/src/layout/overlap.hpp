#pragma once

#include "driver/pointers.hpp"
#include "layout/layout.hpp"

#include <optional>

namespace streamcopy::detail {

/// Throws if the destination has two elements in one place, as a broadcast view has.
void refuse_repeated_destination(const layout& what, operand_name dst);

/// Throws if the two sides share a byte. Views that only interleave pass.
void refuse_overlap(const layout& what);

struct tagged_range {
  byte_range range;
  std::size_t tag;
};

/// Destination ranges, sorted so that collisions are quick to find.
class destination_set {
 public:
  explicit destination_set(std::vector<tagged_range> ranges);

  /// The tags of two destinations that overlap.
  [[nodiscard]] std::optional<std::pair<std::size_t, std::size_t>> collision() const;

  /// The tag of a destination that meets `range`. There must be no collision.
  [[nodiscard]] std::optional<std::size_t> meeting(byte_range range) const;

 private:
  std::vector<tagged_range> sorted_;
};

}  // namespace streamcopy::detail
