#pragma once

#include "layout/host_work.hpp"
#include "staging/pool.hpp"

namespace streamcopy::detail {

/// Queues the copy between a chunk's block and the device.
using queue_chunk = std::function<void(const staged_chunk&, const staging_block&)>;

/// Returns when the source has been read. Chunks are filled while earlier ones fly.
void run_upload(stream_call& call, std::span<const staged_chunk> chunks, std::size_t nbytes,
                const queue_chunk& queue);

/// Returns when the destination is complete.
void run_download(stream_call& call, std::span<const staged_chunk> chunks, std::size_t nbytes,
                  const queue_chunk& queue);

}  // namespace streamcopy::detail
