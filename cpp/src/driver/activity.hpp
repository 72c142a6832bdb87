#pragma once

#include <cstdint>

namespace streamcopy::detail {

enum class activity : std::uint8_t { idle, busy, unknown };

/// Whether a kernel ran on any GPU of this process during NVML's last sample, which is up to a
/// second long. CUDA's own ways to ask would wait, or end another thread's capture.
[[nodiscard]] activity recent_activity();

}  // namespace streamcopy::detail
