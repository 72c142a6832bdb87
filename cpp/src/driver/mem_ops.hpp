#pragma once

#include "driver/pins.hpp"

#include <streamcopy/mem_ops.hpp>

#include <functional>

namespace streamcopy::detail {

/// Throws for a bad or unsupported operation. The result queues them all.
[[nodiscard]] std::function<void(stream_handle)> encode_mem_ops(std::span<const mem_op> ops,
                                                                int device,
                                                                registration_uses& registered);

}  // namespace streamcopy::detail
