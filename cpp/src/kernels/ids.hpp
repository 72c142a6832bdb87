#pragma once

#include "kernels/bodies.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace streamcopy::detail {

/// Each is a module, loaded when it is first needed.
enum class kernel_set : std::uint8_t { copy, add, codec };

struct kernel_id {
  kernel_set set;
  std::uint8_t position;
};

#define STREAMCOPY_NAME(name, Arguments) #name,
inline constexpr std::array copy_kernel_names{STREAMCOPY_COPY_KERNELS(STREAMCOPY_NAME)};
inline constexpr std::array add_kernel_names{STREAMCOPY_ADD_KERNELS(STREAMCOPY_NAME)};
inline constexpr std::array codec_kernel_names{STREAMCOPY_CODEC_KERNELS(STREAMCOPY_NAME)};
#undef STREAMCOPY_NAME

consteval kernel_id kernel_named(std::string_view name) {
  const auto position_in = [&](const auto& names) {
    return static_cast<std::uint8_t>(std::ranges::find(names, name) - names.begin());
  };
  if (position_in(copy_kernel_names) < copy_kernel_names.size()) {
    return {kernel_set::copy, position_in(copy_kernel_names)};
  }
  return position_in(add_kernel_names) < add_kernel_names.size()
             ? kernel_id{kernel_set::add, position_in(add_kernel_names)}
             : kernel_id{kernel_set::codec, position_in(codec_kernel_names)};
}

// The kernel that takes a type of arguments.
#define STREAMCOPY_DEFINE(name, Arguments) \
  constexpr kernel_id kernel_for(const kernels::Arguments&) noexcept { return kernel_named(#name); }
STREAMCOPY_ALL_KERNELS(STREAMCOPY_DEFINE)
#undef STREAMCOPY_DEFINE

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
