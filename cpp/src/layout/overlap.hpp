#pragma once

#include "layout/layout.hpp"
#include "support/message.hpp"

#include <optional>

namespace streamcopy::detail {

inline void refuse_read_only(const view& dst, operand_name name) {
  if (dst.read_only) refuse(name, " was made from const memory; pass writable memory");
}

inline constexpr std::size_t most_runs_compared = 4 * mib;

struct overlapping_step {
  std::size_t step_bytes;
  std::size_t span_bytes;
};

/// An axis of the destination that steps over less than the axes within it span.
[[nodiscard]] std::optional<overlapping_step> self_overlap(layout what);

/// Throws if the destination has two elements in one place, as a broadcast view has.
void refuse_repeated_destination(const layout& what, operand_name dst);

/// Throws if the two sides share a byte. Views that only interleave pass.
void refuse_overlap(const layout& what);

/// Runs of bytes at equal steps.
struct spaced_runs {
  const void* first;
  std::size_t count;
  std::ptrdiff_t step_bytes;
  std::size_t run_bytes;
};

/// Of at least one run. It begins at zero if they do.
[[nodiscard]] inline byte_range bounds_of(const spaced_runs& runs) noexcept {
  if (runs.first == nullptr) return {0, runs.run_bytes};
  const std::size_t reach = (runs.count - 1) * static_cast<std::size_t>(std::abs(runs.step_bytes));
  return {address_of(runs.first) - (runs.step_bytes < 0 ? reach : 0), reach + runs.run_bytes};
}

/// The runs of `apart` may not overlap each other.
[[nodiscard]] bool share_a_byte(spaced_runs apart, spaced_runs other);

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

/// The pairs of a batch, to be checked against each other.
class pair_set {
 public:
  void add(const layout& pair, std::size_t position) { add(pair, pair, position); }

  /// For a pair whose sides have different runs. It takes one side from each layout.
  void add(const layout& dst, const layout& src, std::size_t position);

  /// Throws if two destinations overlap, or a source and a destination. Views are compared run by
  /// run only if their bounds meet something.
  void refuse_dependence();

 private:
  struct view_pair {
    layout dst;
    layout src;
    std::size_t position;
  };

  void add_ranges(byte_range dst, byte_range src, std::size_t position);
  [[nodiscard]] bool bounds_are_apart() const;
  [[nodiscard]] bool columns_are_apart() const;

  std::vector<tagged_range> written_;
  std::vector<tagged_range> read_;
  std::vector<view_pair> views_;
};

}  // namespace streamcopy::detail
