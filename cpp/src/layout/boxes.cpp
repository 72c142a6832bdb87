#include "layout/layout.hpp"

#include <limits>

namespace streamcopy::detail {

boxes::boxes(const layout& what) : looped{what.axes} {
  constexpr std::ptrdiff_t largest_pitch = std::numeric_limits<std::int32_t>::max();
  const auto take_longest = [&](axis& into, auto fits) {
    auto best = looped.end();
    for (auto each = looped.begin(); each != looped.end(); ++each) {
      if (fits(*each) && (best == looped.end() || each->extent > best->extent)) best = each;
    }
    if (best == looped.end()) return false;
    into = *best;
    looped.erase(best);
    return true;
  };
  const auto is_pitch = [&](std::ptrdiff_t stride) {
    return stride >= static_cast<std::ptrdiff_t>(what.run_bytes) && stride <= largest_pitch;
  };
  const auto spans_rows = [&](std::ptrdiff_t stride, std::ptrdiff_t pitch) {
    return stride % pitch == 0 && stride / pitch >= static_cast<std::ptrdiff_t>(rows.extent);
  };
  const auto fits_rows = [&](const axis& each) {
    return is_pitch(each.dst_stride) && is_pitch(each.src_stride);
  };
  const auto fits_slices = [&](const axis& each) {
    return spans_rows(each.dst_stride, rows.dst_stride) &&
           spans_rows(each.src_stride, rows.src_stride);
  };
  if (!take_longest(rows, fits_rows) || take_longest(slices, fits_slices)) return;
  // The longest axis has none outside it that fits, but it may itself fit outside another.
  for (auto inner = looped.begin(); inner != looped.end(); ++inner) {
    std::swap(rows, *inner);
    if (fits_rows(rows) && fits_slices(*inner)) {
      slices = *inner;
      looped.erase(inner);
      return;
    }
    std::swap(rows, *inner);
  }
}

}  // namespace streamcopy::detail
