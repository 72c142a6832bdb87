#pragma once

#include "sync/stream_call.hpp"

namespace streamcopy::detail {

/// Whether to wait for memory to come free before throwing `out_of_memory`.
enum class patience : std::uint8_t { none, insist };

/// On the stream's device, and never part of a graph.
[[nodiscard]] std::shared_ptr<allocation> allocate_on(stream_call& call, std::size_t nbytes,
                                                      patience wait = patience::insist);

/// The same as a buffer, from `resource` if there is one.
[[nodiscard]] buffer allocate_buffer(stream_call& call, std::size_t nbytes,
                                     const std::shared_ptr<memory_resource>& resource = {});

/// A stream of ours that is never destroyed and never captures.
[[nodiscard]] stream_ref private_stream(int device);

[[nodiscard]] std::size_t device_bytes_in_use();

/// Lets `device` reach, or no longer reach, all our memory on `peer`.
void set_memory_access(int device, int peer, bool allowed);

}  // namespace streamcopy::detail
