#include "layout/layout.hpp"

#include "support/message.hpp"

#include <algorithm>
#include <cstdlib>
#include <ranges>

namespace streamcopy::detail {
namespace {

template <class Axis>
auto& stride_of(Axis& along, side which) noexcept {
  return which == side::dst ? along.dst_stride : along.src_stride;
}

std::ptrdiff_t times(std::size_t count, std::ptrdiff_t stride) noexcept {
  return static_cast<std::ptrdiff_t>(count * static_cast<std::size_t>(stride));
}

/// Innermost first, starting with the bytes of the run, and as few as possible.
std::vector<dimension> fewest_dimensions(const view& operand) {
  std::vector<dimension> merged{{operand.run_bytes, 1}};
  for (const auto& each : std::views::reverse(operand.dimensions)) {
    if (each.extent == 1) continue;
    if (each.stride_bytes == times(merged.back().extent, merged.back().stride_bytes)) {
      merged.back().extent *= each.extent;
    } else {
      merged.push_back(each);
    }
  }
  return merged;
}

}  // namespace

std::size_t layout::nbytes() const noexcept {
  std::size_t total = run_bytes;
  for (const auto& each : axes) total *= each.extent;
  return total;
}

byte_range layout::bounds(side which) const noexcept {
  byte_range range{which == side::dst ? address_of(dst) : address_of(src), run_bytes};
  for (const auto& each : axes) {
    const std::ptrdiff_t reach = times(each.extent - 1, stride_of(each, which));
    range.nbytes += static_cast<std::size_t>(std::abs(reach));
    if (reach < 0) range.begin -= static_cast<std::size_t>(-reach);
  }
  return range;
}

void layout::merge() {
  std::vector<axis> merged;
  for (const auto& each : std::views::reverse(axes)) {
    if (each.extent == 1) continue;
    const axis inner = merged.empty() ? axis{run_bytes, 1, 1} : merged.back();
    if (each.dst_stride == times(inner.extent, inner.dst_stride) &&
        each.src_stride == times(inner.extent, inner.src_stride)) {
      (merged.empty() ? run_bytes : merged.back().extent) *= each.extent;
    } else {
      merged.push_back(each);
    }
  }
  axes.assign(merged.rbegin(), merged.rend());
}

void layout::arrange(side lead) {
  if (axes.empty()) return;
  for (auto& each : axes) {
    if (stride_of(each, lead) >= 0) continue;
    dst += times(each.extent - 1, each.dst_stride);
    src += times(each.extent - 1, each.src_stride);
    each = {each.extent, -each.dst_stride, -each.src_stride};
  }
  // A broadcast axis goes outermost, where it splits no run.
  std::ranges::sort(axes, std::greater{}, [&](const axis& each) {
    return static_cast<std::size_t>(stride_of(each, lead)) - 1;
  });
  merge();
}

layout layout::packed(side which) const {
  layout result = *this;
  if (which == side::dst) result.dst = nullptr;
  if (which == side::src) result.src = nullptr;
  std::size_t inner_bytes = run_bytes;
  for (auto& each : std::views::reverse(result.axes)) {
    stride_of(each, which) = static_cast<std::ptrdiff_t>(inner_bytes);
    inner_bytes *= each.extent;
  }
  result.merge();
  return result;
}

layout pair_up(const view& dst, const view& src) {
  layout paired{static_cast<std::byte*>(dst.data), static_cast<const std::byte*>(src.data),
                dst.run_bytes};
  if (dst.dimensions.empty() && src.dimensions.empty()) return paired;
  paired.run_bytes = 1;
  auto to = fewest_dimensions(dst);
  auto from = fewest_dimensions(src);
  for (std::size_t i = 0, j = 0; i < to.size() && j < from.size();) {
    const std::size_t extent = std::min(to[i].extent, from[j].extent);
    if (to[i].extent % extent != 0 || from[j].extent % extent != 0) {
      refuse("dst and src are both non-contiguous and their rows do not line up (", to[i].extent,
             " against ", from[j].extent, "); make one of them contiguous");
    }
    paired.axes.push_back({extent, to[i].stride_bytes, from[j].stride_bytes});
    const auto consume = [extent](dimension& each) {
      each = {each.extent / extent, times(extent, each.stride_bytes)};
      return each.extent == 1;
    };
    if (consume(to[i])) ++i;
    if (consume(from[j])) ++j;
  }
  std::ranges::reverse(paired.axes);
  paired.merge();
  return paired;
}

partition::partition(layout whole, std::size_t most_bytes)
    : whole_{std::move(whole)}, cut_axis_{whole_.axes.size()} {
  std::size_t inner_bytes = 1;
  std::size_t extent = whole_.run_bytes;
  for (; cut_axis_ > 0 && inner_bytes * extent <= most_bytes;
       extent = whole_.axes[--cut_axis_].extent) {
    inner_bytes *= extent;
  }
  step_ = most_bytes / inner_bytes;
  count_ = cuts_ = divide_up(extent, step_);
  for (std::size_t i = 0; i < cut_axis_; ++i) count_ *= whole_.axes[i].extent;
}

layout partition::part(std::size_t index) const {
  layout result{whole_.dst, whole_.src, whole_.run_bytes};
  const auto advance = [&](std::size_t steps, const axis& along) {
    result.dst += times(steps, along.dst_stride);
    result.src += times(steps, along.src_stride);
  };
  const std::size_t first = index % cuts_ * step_;
  if (cut_axis_ == whole_.axes.size()) {
    advance(first, {0, 1, 1});
    result.run_bytes = std::min(step_, whole_.run_bytes - first);
  } else {
    result.axes.assign(whole_.axes.begin() + static_cast<std::ptrdiff_t>(cut_axis_),
                       whole_.axes.end());
    advance(first, result.axes.front());
    result.axes.front().extent = std::min(step_, result.axes.front().extent - first);
  }
  index /= cuts_;
  for (std::size_t i = cut_axis_; i-- > 0; index /= whole_.axes[i].extent) {
    advance(index % whole_.axes[i].extent, whole_.axes[i]);
  }
  return result;
}

}  // namespace streamcopy::detail
