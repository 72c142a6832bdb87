#pragma once

#include <streamcopy/mem_ops.hpp>

namespace streamcopy::detail {

/// Who ends a memory wait.
enum class ended_by : std::uint8_t {
  program,   ///< Perhaps by a later call on another stream, so none may be made to wait for it.
  watchdog,  ///< At the latest. It is like any slow work.
};

transfer queue_mem_ops(std::span<const mem_op> ops, stream_ref stream, owner held,
                       std::span<const dependency> after, ended_by waits);

}  // namespace streamcopy::detail
