#pragma once

#include "layout/layers.hpp"
#include "plan/request.hpp"

namespace streamcopy::detail {

/// Layered rows whose host side has long stretches. The kernel moves a window of rows between the
/// device and an image of those stretches in scratch memory, and the copy engines cross the link.
struct layered_bounce {
  side host;
  std::size_t stretch_bytes;  ///< Of one row.
  std::size_t rows_a_window;
  std::vector<std::uintptr_t> stretches;  ///< Where those of row 0 are on the host.
  layer_group in_scratch;                 ///< With the image, at address 0, for its host side.

  /// The image has a plane for each stretch, and in it that stretch of each row of the window.
  [[nodiscard]] std::size_t plane_bytes() const noexcept { return rows_a_window * stretch_bytes; }
  [[nodiscard]] std::size_t scratch_bytes() const noexcept {
    return stretches.size() * plane_bytes();
  }
};

[[nodiscard]] std::optional<layered_bounce> plan_bounce(const indexed_rows& job,
                                                        const call_facts& facts);

/// The groups' runs as pieces, for the choice of a route.
[[nodiscard]] batch_shape shape_of(std::span<const layer_group> groups, std::size_t count,
                                   int device) noexcept;

}  // namespace streamcopy::detail
