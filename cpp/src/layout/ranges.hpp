#pragma once

#include <streamcopy/view.hpp>

#include <vector>

namespace streamcopy::detail {

/// The same bytes in the same order, with as few dimensions as they need. It may not be empty.
[[nodiscard]] view merged(view whole);

/// A few views that, one after another, have some of a view's bytes in row-major order.
[[nodiscard]] std::vector<view> views_of_range(const view& whole, std::size_t begin,
                                               std::size_t nbytes);

}  // namespace streamcopy::detail
