#pragma once

#include <streamcopy/batch.hpp>

namespace streamcopy {

/// An array of any strides, or a stack of them, and the rows to take from it.
struct layered_rows {
  /// Their `dimensions` are their axes, and their runs are elements.
  std::span<const view> layers{};
  /// Whether the layers make up a first axis. If not, there must be just one.
  bool stacked{};
  std::optional<row_index> index{};
};

/// `copy_rows` along any axis: with `axis` 1, `dst[:, dst.index] = src[:, src.index]`. The axes
/// before it must be equal on both sides. Layers of `dst` that share memory are refused.
/// `options.parts` are those of each element.
STREAMCOPY_API transfer copy_rows(const layered_rows& dst, const layered_rows& src,
                                  std::size_t axis, stream_ref stream, batch_options options = {});

[[nodiscard]] STREAMCOPY_API explanation explain_rows(const layered_rows& dst,
                                                      const layered_rows& src, std::size_t axis,
                                                      stream_ref stream,
                                                      const batch_options& options = {});

}  // namespace streamcopy
