#pragma once

#include "plan/layers.hpp"
#include "plan/packing.hpp"
#include "plan/request.hpp"

namespace streamcopy::detail {

/// Everything that is decided about a request before any of it is queued.
struct schedule {
  std::vector<view_step> views;
  plan direct;
  std::optional<byte_range> bounced;
  std::optional<layered_bounce> bounced_layers;
  packing uploads;
  packing downloads;
  bool uses_kernel{};
  std::size_t scratch_bytes{};
  plan summary;  ///< What `explain` says.
};

[[nodiscard]] schedule make_schedule(const request& asked, const call_facts& facts);

/// Whether the kernel can look up a device index. If not, the host has to fetch it.
[[nodiscard]] bool kernel_takes(const indexed_rows& job, const request::terms& asked,
                                const call_facts& facts) noexcept;

/// The path, if rows with host indices had better be copied as rows than as a piece each.
[[nodiscard]] std::optional<path> path_as_rows(const indexed_rows& job, std::size_t row_bytes,
                                               const request::terms& asked,
                                               const call_facts& facts);

/// Whether a batch copies a pair of views as `copy` would, instead of as one piece for each run.
[[nodiscard]] bool keeps_view_whole(const located_view& job, kernel_use wish,
                                    const call_facts& facts) noexcept;

}  // namespace streamcopy::detail
