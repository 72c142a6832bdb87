#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace streamcopy {

struct dimension {
  std::size_t extent{};
  std::ptrdiff_t stride_bytes{};
};

/// Host or device memory: a run of `run_bytes` at each point of a grid, outermost dimension
/// first. Without dimensions it is one contiguous range.
struct view {
  void* data{};
  std::size_t run_bytes{};
  std::vector<dimension> dimensions{};
  bool on_device{};  ///< If set, an address that CUDA does not know is an error, not host memory.
  /// For memory from `allocate_device`: its device. `copy` then need not ask the driver about it.
  std::optional<int> allocated_on{};

  view() = default;
  view(const void* address, std::size_t nbytes)
      : data{const_cast<void*>(address)}, run_bytes{nbytes} {}

  [[nodiscard]] std::size_t nbytes() const noexcept {
    std::size_t total = run_bytes;
    for (const auto& each : dimensions) total *= each.extent;
    return total;
  }
};

}  // namespace streamcopy
