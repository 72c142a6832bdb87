#pragma once

#include <streamcopy/mem_ops.hpp>

namespace streamcopy::detail {

/// What a device can do. It never changes.
struct device_traits {
  int compute_major{};
  int compute_minor{};
  int multiprocessors{};
  int host_node{};  ///< The nearest NUMA node.
  bool has_pools{};
  bool maps_device_memory{};  ///< By the virtual memory calls,
  bool maps_host_memory{};    ///< which free without waiting for the GPU.
  bool reaches_pageable_memory{};
  bool keeps_registered_addresses{};  ///< Registered memory has the same address on the device.
  mem_op_features mem_ops{};
};

[[nodiscard]] const device_traits& traits_of(int device);

/// Lets `device` reach, or no longer reach, the plain allocations of `peer`.
void set_context_access(int device, int peer, bool allowed);

enum class activity : std::uint8_t { idle, busy, unknown };

/// Whether a kernel ran on any GPU of this process during NVML's last sample, which is up to a
/// second long. CUDA's own ways to ask would wait, or end another thread's capture.
[[nodiscard]] activity recent_activity();

}  // namespace streamcopy::detail
