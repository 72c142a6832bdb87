#pragma once

#include "layout/host_work.hpp"
#include "staging/byte_copy.hpp"
#include "staging/pool.hpp"
#include "staging/workers.hpp"

namespace streamcopy::detail {

/// Queues the copy between a chunk's block and the device.
using queue_chunk = std::function<void(const staged_chunk&, const staging_block&)>;

/// Returns when the source has been read. Chunks are filled while earlier ones fly.
void run_upload(stream_call& call, std::span<const staged_chunk> chunks, std::size_t nbytes,
                const queue_chunk& queue);

/// Returns when the destination is complete.
void run_download(stream_call& call, std::span<const staged_chunk> chunks, std::size_t nbytes,
                  const queue_chunk& queue);

/// Starts filling a staging block, or for `side::dst` emptying it, on the workers if it is large.
/// `work` must outlive the group.
[[nodiscard]] task_group start_host_copy(const host_work& work, side staged, std::byte* block,
                                         cache_use how);

/// Makes a copy that has no staged side. It can be interrupted.
void copy_on_host(const host_work& work, std::size_t nbytes);

}  // namespace streamcopy::detail
