#pragma once

#include "driver/context.hpp"

#include <streamcopy/testing.hpp>

namespace streamcopy::detail {

using executable_handle = CUgraphExec_st*;

/// Gives `object` to the graph that the stream captures into. A driver thread, which may not call
/// CUDA, runs `release` once no graph or launch needs it. That also happens if this throws.
void retain_in_graph(stream_handle stream, void* object, void (*release)(void*) noexcept);

void begin_capture(stream_ref stream, testing::capture_mode mode);
[[nodiscard]] executable_handle end_capture(stream_ref stream);
void abandon_capture(stream_ref stream) noexcept;
void launch_graph(executable_handle graph, stream_handle stream);
void destroy_graph(executable_handle graph) noexcept;

}  // namespace streamcopy::detail
