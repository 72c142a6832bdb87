#pragma once

#include "plan/rows.hpp"

#include <streamcopy/add.hpp>

#include <vector>

namespace streamcopy::detail {

constexpr std::size_t size_of(element_type type) noexcept {
  using enum element_type;
  if (type == float16 || type == bfloat16) return 2;
  return type == float32 || type == int32 ? 4 : 8;
}

/// All that the choice of a route needs to know of a call.
struct add_shape {
  row_format format{};
  std::size_t count{};
  std::size_t dst_rows{};
  std::size_t src_rows{};
  std::size_t dst_alignment{16};  ///< Of the base and the pitch, up to 16.
  std::size_t src_alignment{16};
  bool dst_on_host{};
  bool src_on_host{};
  bool deterministic{};
  bool device_index{};                       ///< For the destination,
  std::span<const std::uint64_t> numbers{};  ///< or else this, if it has an index.

  [[nodiscard]] std::size_t row_bytes() const noexcept {
    return format.width * size_of(format.type);
  }
};

struct add_facts {
  int compute_major{9};
  add_route forced{};
  bool use_bulk_reduce{};
};

/// Throws if the call needs the grouped route and is too large for it.
[[nodiscard]] add_plan choose_add_route(const add_shape& shape, const add_facts& facts);

/// Adds the launches of a route.
void plan_additions(plan& out, const add_plan& chosen, const add_shape& shape,
                    const kernel_rows& dst, const kernel_rows& src, const call_facts& facts);

/// How often one row must turn up in a sample of the index for grouping to win.
[[nodiscard]] unsigned hot_samples(const add_shape& shape) noexcept;

/// The grouped route's steps, and where each keeps its data in one block of scratch memory.
struct grouping {
  struct level {
    std::size_t count;
    std::size_t span;
    std::size_t next_entries_at;
    std::size_t partials_at;
  };

  explicit grouping(const add_shape& shape);

  bool by_vectors;
  unsigned passes;
  unsigned bits_a_pass;
  std::size_t state_at;
  std::size_t totals_at;
  std::size_t table_at;
  std::array<std::size_t, 2> entries_at;
  std::vector<level> levels;
  std::size_t scratch_bytes{};
};

}  // namespace streamcopy::detail
