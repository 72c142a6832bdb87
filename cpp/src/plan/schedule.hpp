#pragma once

#include "plan/packing.hpp"
#include "plan/request.hpp"

namespace streamcopy::detail {

/// Everything that is decided about a request before any of it is queued.
struct schedule {
  std::vector<view_step> views;
  plan direct;
  packing uploads;
  packing downloads;
  bool uses_kernel{};
  plan summary;  ///< What `explain` says.
};

[[nodiscard]] schedule make_schedule(const request& asked, const call_facts& facts);

/// Whether the kernel can look up a device index. If not, the host has to fetch it.
[[nodiscard]] bool kernel_takes(const indexed_rows& job, const request::terms& asked,
                                const call_facts& facts) noexcept;

/// Whether a batch copies a pair of views as `copy` would, instead of as one piece for each run.
[[nodiscard]] bool keeps_view_whole(const located_view& job, kernel_use wish,
                                    const call_facts& facts) noexcept;

}  // namespace streamcopy::detail
