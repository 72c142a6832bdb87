#pragma once

#include "support/memory_facts.hpp"
#include "support/message.hpp"

#include <streamcopy/copy.hpp>

namespace streamcopy::detail {

enum class path : std::uint8_t {
  direct,    ///< The driver reads and writes the operands themselves.
  upload,    ///< The source is read into staging now.
  download,  ///< The destination is filled from staging before the call returns.
  host,      ///< The host waits for the stream, then copies.
};

/// Pageable memory reaches the driver only inside a graph. Anywhere else the driver may block on
/// it, or touch it after the call has returned.
constexpr path choose_path(memory_kind dst, memory_kind src, read_mode read,
                           bool capturing) noexcept {
  const bool snapshot = read == read_mode::now && on_host(src);
  if (capturing) return snapshot ? path::upload : path::direct;
  if (dst == memory_kind::pageable) return on_host(src) ? path::host : path::download;
  return snapshot || src == memory_kind::pageable ? path::upload : path::direct;
}

/// A device array in ordinary host memory is read in stream order, like any other.
constexpr read_mode read_mode_for(const memory_facts& src, read_mode asked) noexcept {
  return src.device_writes ? read_mode::stream : asked;
}

/// Tells a caller who asked whether the call itself reads the source.
constexpr void report_read(bool* was_read, const memory_facts& dst, const memory_facts& src,
                           read_mode asked, bool capturing) noexcept {
  if (was_read == nullptr) return;
  *was_read = choose_path(dst.kind, src.kind, read_mode_for(src, asked), capturing) != path::direct;
}

/// Without peer access, only the peer calls reach another GPU's pool. No graph can record them.
constexpr bool needs_peer_call(const memory_facts& dst, const memory_facts& src,
                               bool capturing) noexcept {
  return between_devices(dst, src) && !capturing;
}

/// Throws if the driver would be handed a range that is only partly registered.
void refuse_partly_pinned(path chosen, bool capturing, const memory_facts& dst,
                          const memory_facts& src, operand_name dst_name, operand_name src_name);

}  // namespace streamcopy::detail
