#pragma once

#include "driver/context.hpp"
#include "kernels/bodies.hpp"
#include "kernels/state.hpp"

#include <algorithm>

namespace streamcopy::detail {

/// Each is a module, loaded when it is first needed.
enum class kernel_set : std::uint8_t { copy, add };

/// It loads nothing.
[[nodiscard]] kernel_state look_at_kernels(const stream_scope& stream, kernel_set which);

/// Loads them into the stream's context, if they are not there and no memory wait is pending.
[[nodiscard]] kernel_state load_kernels(const stream_scope& stream, kernel_set which);

/// Throws unless they are loaded or may be.
void require_kernels(const kernel_state& state);

enum class traffic : std::uint8_t { device, link };

/// Enough blocks for `threads`, but few if they cross the link.
[[nodiscard]] std::size_t blocks_for(std::size_t threads, traffic kind, const stream_scope& stream);

// A launch for each kernel, chosen by the type of its arguments. The kernels must be loaded.
#define STREAMCOPY_DECLARE(name, Arguments) \
  void launch(const kernels::Arguments& arguments, std::size_t blocks, const stream_scope& stream);
STREAMCOPY_COPY_KERNELS(STREAMCOPY_DECLARE)
STREAMCOPY_ADD_KERNELS(STREAMCOPY_DECLARE)
#undef STREAMCOPY_DECLARE

}  // namespace streamcopy::detail
