#pragma once

#include <streamcopy/mem_ops.hpp>

#include <optional>

namespace streamcopy::detail {

/// What a device can do. It never changes.
struct device_traits {
  int compute_major{};
  int compute_minor{};
  int multiprocessors{};
  std::optional<int> nearest_node;  ///< Of NUMA, if the driver says.
  bool has_pools{};
  bool maps_device_memory{};  ///< By the virtual memory calls,
  bool maps_host_memory{};    ///< which free without waiting for the GPU.
  bool reaches_pageable_memory{};
  bool keeps_registered_addresses{};  ///< Registered memory has the same address on the device.
  bool registers_read_only{};
  mem_op_features mem_ops{};

  [[nodiscard]] int host_node() const noexcept { return nearest_node.value_or(0); }
};

[[nodiscard]] const device_traits& traits_of(int device);

/// Lets `device` reach, or no longer reach, the plain allocations of `peer`.
void set_context_access(int device, int peer, bool allowed);

}  // namespace streamcopy::detail
