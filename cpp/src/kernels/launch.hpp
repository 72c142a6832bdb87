#pragma once

#include "kernels/ids.hpp"
#include "sync/stream_call.hpp"

namespace streamcopy::detail {

/// It loads nothing.
[[nodiscard]] kernel_state look_at_kernels(const stream_call& call, kernel_set which);

/// Loads them into the stream's context, if they are not there and no memory wait is pending.
[[nodiscard]] kernel_state load_kernels(const stream_call& call, kernel_set which);

/// Throws unless they are loaded or may be.
void require_kernels(const kernel_state& state);

/// The kernels must be loaded.
void launch(kernel_id kernel, const void* arguments, std::size_t blocks, const stream_call& call);

}  // namespace streamcopy::detail
