#pragma once

#include "layout/layout.hpp"

namespace streamcopy::detail {

/// A layout as one 2D or 3D copy for each point of the axes that are left.
struct boxes {
  axis rows{1, 0, 0};
  axis slices{1, 0, 0};
  std::vector<axis> looped;

  explicit boxes(const layout& what);

  [[nodiscard]] std::size_t calls() const noexcept {
    std::size_t total = 1;
    for (const auto& each : looped) total *= each.extent;
    return total;
  }
};

}  // namespace streamcopy::detail
