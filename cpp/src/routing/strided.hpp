#pragma once

#include "driver/context.hpp"
#include "driver/pointers.hpp"
#include "layout/layout.hpp"

#include <streamcopy/plan.hpp>

namespace streamcopy::detail {

/// How a layout reaches the driver, with no staging.
struct direct_route {
  plan summary;
  bool servable{true};
  std::size_t calls{1};
};

/// The first that applies: the rule if it is contiguous, a few 2D or 3D copies, the kernel, many
/// such copies.
[[nodiscard]] direct_route choose_direct_route(const layout& what, const memory_facts& dst,
                                               const memory_facts& src, const stream_scope& stream);

/// Uses the kernel if `chosen` says so and the memory allows it. Any layout works otherwise.
void queue_direct(const layout& what, const memory_facts& dst, const memory_facts& src, api chosen,
                  const stream_scope& stream);

}  // namespace streamcopy::detail
