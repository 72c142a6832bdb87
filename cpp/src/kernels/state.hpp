#pragma once

#include <cstdint>

namespace streamcopy::detail {

/// Loading waits for all running GPU work.
enum class load_when : std::uint8_t {
  idle,    ///< Only if the stream has nothing queued: another route will do meanwhile.
  needed,  ///< Unless a memory wait is pending, which could make it wait for ever.
};

/// Whether the kernels can be used on a stream.
struct kernel_state {
  const char* refusal{"the kernel is switched off"};  ///< Why they never can.
  bool loaded{};
  bool stream_busy{};
  bool wait_pending{};

  /// Null if they are loaded, or may be.
  [[nodiscard]] constexpr const char* why_not(load_when urgency) const noexcept {
    if (refusal != nullptr || loaded) return refusal;
    if (urgency == load_when::idle && stream_busy) {
      return "the kernel is not loaded, and loading would wait for the stream; call warm_up() "
             "first";
    }
    return wait_pending
               ? "the kernel cannot be loaded while a memory wait is pending; call warm_up() first"
               : nullptr;
  }
};

}  // namespace streamcopy::detail
