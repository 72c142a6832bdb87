#pragma once

#include "plan/plan.hpp"
#include "plan/staging.hpp"

namespace streamcopy::detail {

/// A non-empty pair of views whose elements are converted.
struct cast_job {
  /// Throws unless the two have the same number of whole elements, of types that convert.
  cast_job(const view& to, const view& from, const operand_names& given_names);

  /// Each point is an element, which its run of one byte only stands for.
  layout points;
  cast_type dst_type;
  cast_type src_type;
  operand_names names;
  memory_facts dst;
  memory_facts src;

  /// One side's bytes, paired with offsets in a buffer that has them in order.
  [[nodiscard]] layout bytes_of(side which) const;
};

[[nodiscard]] constexpr bool converts(const view& dst, const view& src) noexcept {
  return dst.cast_as != src.cast_as;
}

/// Adds the steps. The kernel converts on the device, and a side that lies anywhere else passes
/// through scratch memory, a window at a time.
void plan_casts(plan& out, std::span<const cast_job> jobs, const call_facts& facts);

}  // namespace streamcopy::detail
