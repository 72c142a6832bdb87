#pragma once

#include "bodies.hpp"
#include "driver/context.hpp"

namespace streamcopy::detail {

enum class kernel_name : std::uint8_t { pieces, few_pieces, rows, strided, load_sms };

/// Loading waits for all running GPU work.
enum class load_when : std::uint8_t {
  idle,    ///< Only if the stream has nothing queued: another route will do meanwhile.
  needed,  ///< Unless a memory wait is pending, which could make it wait for ever.
};

/// Loads the kernels into the stream's context if need be. Null if they are ready.
[[nodiscard]] const char* why_no_kernel(const stream_scope& stream, load_when urgency);

/// Launches a loaded kernel with enough blocks for `threads`, but few if it crosses the link.
void launch(kernel_name which, void* arguments, std::size_t threads, bool host_traffic,
            const stream_scope& stream);

void launch_blocks(kernel_name which, void* arguments, std::size_t blocks,
                   const stream_scope& stream);

/// The most bytes for one warp, so that a few large pieces still occupy many warps.
[[nodiscard]] std::size_t segment_bytes(std::size_t total_bytes) noexcept;

}  // namespace streamcopy::detail
