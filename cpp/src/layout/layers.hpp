#pragma once

#include "layout/layout.hpp"
#include "support/memory_facts.hpp"

// The geometry of rows that are spread over layers and further axes.
namespace streamcopy::detail {

/// One layer's origin on both sides.
struct layer_pair {
  std::byte* dst;
  const std::byte* src;
  const memory_facts* dst_memory;
  const memory_facts* src_memory;

  [[nodiscard]] std::uintptr_t origin(side which) const noexcept {
    return which == side::dst ? address_of(dst) : address_of(src);
  }
  [[nodiscard]] const memory_facts& memory(side which) const noexcept {
    return which == side::dst ? *dst_memory : *src_memory;
  }
};

/// Layers with equal strides.
struct layer_group {
  layout row;  ///< Row 0 of the first layer.
  axis rows;   ///< Only its strides count.
  std::vector<layer_pair> layers{};

  /// One layer, whose rows are each a single run.
  [[nodiscard]] static layer_group of_runs(std::size_t run_bytes, std::ptrdiff_t dst_pitch_bytes,
                                           std::ptrdiff_t src_pitch_bytes, layer_pair only) {
    layer_group made{.rows = {0, dst_pitch_bytes, src_pitch_bytes}};
    made.row.run_bytes = run_bytes;
    made.layers.push_back(only);
    return made;
  }

  [[nodiscard]] std::size_t runs_a_row() const noexcept {
    return layers.size() * (row.nbytes() / row.run_bytes);
  }

  /// Calls `visit(dst, src, layer)` for each run of a pair of rows.
  template <class Visit>
  void for_each_run(std::uint64_t dst_row, std::uint64_t src_row, Visit visit) const {
    for (const layer_pair& each : layers) {
      auto at_point = [&](std::byte* to, const std::byte* from) { visit(to, from, each); };
      std::byte* dst = each.dst + (static_cast<std::ptrdiff_t>(dst_row) * rows.dst_stride);
      const std::byte* src = each.src + (static_cast<std::ptrdiff_t>(src_row) * rows.src_stride);
      row.axes.empty() ? visit(dst, src, each) : for_each_point(dst, src, row.axes, at_point);
    }
  }
};

[[nodiscard]] view without_axis(const view& whole, std::size_t axis);

/// The part of a view at one position of an axis.
[[nodiscard]] view slice_of(const view& whole, std::size_t axis, std::uint64_t position);

[[nodiscard]] byte_range bounds_of(const view& memory) noexcept;

/// Throws, naming them, if two layers share a byte, or one has two elements in one place.
void refuse_shared_layers(std::span<const view> layers, bool stacked);

}  // namespace streamcopy::detail
