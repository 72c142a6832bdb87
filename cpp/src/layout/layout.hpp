#pragma once

#include "support/basics.hpp"

#include <streamcopy/view.hpp>

#include <span>
#include <vector>

// The geometry of a copy between two views. Nothing here touches memory or the driver.
namespace streamcopy::detail {

struct axis {
  std::size_t extent;
  std::ptrdiff_t dst_stride;
  std::ptrdiff_t src_stride;
};

enum class side : std::uint8_t { dst, src };

constexpr side other(side one) noexcept { return one == side::dst ? side::src : side::dst; }

struct byte_range {
  std::uintptr_t begin;
  std::size_t nbytes;

  [[nodiscard]] bool meets(const byte_range& other) const noexcept {
    return begin < other.begin + other.nbytes && other.begin < begin + nbytes;
  }
};

/// A run of bytes, contiguous on both sides, at each point of a grid. The outermost axis is first.
struct layout {
  std::byte* dst{};
  const std::byte* src{};
  std::size_t run_bytes{};
  std::vector<axis> axes{};

  [[nodiscard]] bool contiguous() const noexcept { return axes.empty(); }
  [[nodiscard]] std::size_t nbytes() const noexcept;
  [[nodiscard]] byte_range bounds(side which) const noexcept;

  /// Reorders the axes so that one side is walked upwards through memory.
  void arrange(side lead);

  /// With one side replaced by offsets in a buffer that has the runs in order.
  [[nodiscard]] layout packed(side which) const;

  /// Joins neighbouring axes, and the run, wherever both sides allow.
  void merge();
};

/// Pairs the bytes of two non-empty views of equal size, in row-major order. Throws if their
/// dimensions cannot be lined up.
[[nodiscard]] layout pair_up(const view& dst, const view& src);

template <class Visit>
void for_each_point(std::byte* dst, const std::byte* src, std::span<const axis> axes,
                    Visit& visit) {
  if (axes.empty()) {
    visit(dst, src);
    return;
  }
  const axis outer = axes.front();
  for (std::ptrdiff_t i = 0; i < static_cast<std::ptrdiff_t>(outer.extent); ++i) {
    for_each_point(dst + (i * outer.dst_stride), src + (i * outer.src_stride), axes.subspan(1),
                   visit);
  }
}

/// Calls `visit(dst, src)` at each point of `axes`, from the layout's origin.
template <class Visit>
void for_each_point(const layout& what, std::span<const axis> axes, Visit visit) {
  for_each_point(what.dst, what.src, axes, visit);
}

/// A layout cut, in order, into parts of at most `most_bytes`.
class partition {
 public:
  partition(layout whole, std::size_t most_bytes);

  [[nodiscard]] std::size_t count() const noexcept { return count_; }
  [[nodiscard]] layout part(std::size_t index) const;

 private:
  layout whole_;
  std::size_t cut_axis_;  // One past the last axis means the run.
  std::size_t step_;
  std::size_t cuts_;
  std::size_t count_;
};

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
