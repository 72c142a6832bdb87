#pragma once

#include "kernels/state.hpp"
#include "support/basics.hpp"

#include <streamcopy/plan.hpp>

#include <algorithm>

// Nothing in this folder calls the driver, reads a setting or queues work: a request and these
// facts go in, and a plan comes out.
namespace streamcopy::detail {

/// The most device memory through which a call rearranges data at a time.
inline constexpr std::size_t window_bytes = 64 * mib;

struct kernel_limits {
  std::size_t least_pieces{};
  std::size_t most_mean_bytes{};
};

struct call_facts {
  stream_facts stream{};
  int device{};
  bool has_batch{true};
  policy rules{};
  std::size_t chunk_bytes{4 * mib};
  std::size_t inline_bytes{};
  // A contiguous copy never needs the rest, and leaves it as it is.
  kernel_state kernels{};
  kernel_limits upload{};
  kernel_limits download{};
  kernel_limits on_device{};
  bool has_scratch{true};

  [[nodiscard]] constexpr route route_for(std::size_t nbytes) const noexcept {
    return choose_route(nbytes, stream, rules);
  }

  /// The largest staging chunk for a call of `nbytes`: small enough that the two sides overlap.
  [[nodiscard]] constexpr std::size_t chunk_bytes_for(std::size_t nbytes) const noexcept {
    return std::min(std::max(round_up(nbytes / 8, 64 * kib), 256 * kib), chunk_bytes);
  }
};

/// A route of the rule, with its reason.
[[nodiscard]] constexpr plan describe(route how, const call_facts& facts) noexcept {
  switch (how) {
    case route::none: return {.reason = "there is nothing to copy"};
    case route::batch_overlap:
      return {.api = api::memcpy_batch_async,
              .prefer_overlap = true,
              .reason = "the size is at or below the overlap threshold"};
    case route::batch:
      return {.api = api::memcpy_batch_async, .reason = "the size is above the overlap threshold"};
    case route::plain: break;
  }
  const char* reason = facts.stream.legacy ? "the batch call refuses the legacy default stream"
                                           : "a graph cannot record a batch call";
  if (!facts.rules.use_batch) reason = "the batch call is switched off";
  if (!facts.has_batch) reason = "the driver has no batch call";
  return {.api = api::memcpy_async, .reason = reason};
}

inline constexpr plan host_plan{.reason = "the host copies it, once the stream has drained"};
inline constexpr plan peer_plan{.api = api::memcpy_async,
                                .reason = "a copy between two GPUs takes the peer call"};

}  // namespace streamcopy::detail
