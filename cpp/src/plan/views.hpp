#pragma once

#include "layout/layout.hpp"
#include "plan/facts.hpp"
#include "plan/path.hpp"

#include <streamcopy/batch.hpp>

namespace streamcopy::detail {

/// A non-empty pair of views, and the memory that they lie in.
struct located_view {
  layout what;
  memory_facts dst;
  memory_facts src;
  operand_name dst_name{"dst"};
  operand_name src_name{"src"};
};

/// How one of them is copied.
struct view_step {
  located_view job;  ///< Its axes are in the order to walk them in.
  path chosen{};
  bool wait_first{};  ///< The host reads the source, and must do so in stream order.
  /// Set if all of it is one driver call of the rule, from one block if it is staged.
  route single_call{route::none};
  std::size_t chunk_bytes{};
  std::size_t scratch_bytes{};  ///< If not zero, the host side passes through device memory.
  plan summary{};

  [[nodiscard]] side staged_side() const noexcept {
    return chosen == path::download ? side::dst : side::src;
  }
};

/// The first that applies: the rule if it is contiguous, the kernel if it is quicker, 2D or 3D
/// copies. Throws if it would take more than `most_calls` of them.
[[nodiscard]] view_step plan_view(located_view job, read_mode read, kernel_use wish,
                                  std::size_t most_calls, const call_facts& facts);

[[nodiscard]] bool kernel_serves(const layout& what, const memory_facts& dst,
                                 const memory_facts& src, int device) noexcept;

}  // namespace streamcopy::detail
