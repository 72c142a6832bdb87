#pragma once

#include "driver/context.hpp"
#include "kernels/bodies.hpp"
#include "kernels/state.hpp"

#include <algorithm>
#include <bit>

namespace streamcopy::detail {

/// Each is a module, loaded when it is first needed.
enum class kernel_set : std::uint8_t { copy, add };

/// It loads nothing.
[[nodiscard]] kernel_state look_at_kernels(const stream_scope& stream, kernel_set which);

/// Loads them into the stream's context, if they are not there and no memory wait is pending.
[[nodiscard]] kernel_state load_kernels(const stream_scope& stream, kernel_set which);

/// Throws unless they are loaded or may be.
void require_kernels(const kernel_state& state);

enum class traffic : std::uint8_t { device, upload, download };

constexpr traffic traffic_between(bool dst_on_host, bool src_on_host) noexcept {
  if (src_on_host) return traffic::upload;
  return dst_on_host ? traffic::download : traffic::device;
}

/// The SMs of an upload that starts on an idle GPU may be badly placed for the kernels that come
/// after it, which then lose a quarter of their speed. Its next launch takes SMs that they leave.
constexpr std::size_t most_bytes_a_launch(traffic kind) noexcept {
  return kind == traffic::upload ? 8 * mib : SIZE_MAX;
}

/// What a warp that copies a range has in flight. `skew` has the bits in which the sides differ.
constexpr std::size_t bytes_a_warp(std::size_t nbytes, std::uintptr_t skew) noexcept {
  return std::min(nbytes, std::size_t{4 * kernels::warp_size} << std::countr_zero(skew | 16U));
}

/// Enough blocks for `threads`. If they cross the link, only as many as fill it: more would queue
/// up in the memory system, in front of other kernels' traffic.
[[nodiscard]] std::size_t blocks_for(std::size_t threads, traffic kind, const stream_scope& stream,
                                     std::size_t bytes_in_flight_a_warp = 1);

// A launch for each kernel, chosen by the type of its arguments. The kernels must be loaded.
#define STREAMCOPY_DECLARE(name, Arguments) \
  void launch(const kernels::Arguments& arguments, std::size_t blocks, const stream_scope& stream);
STREAMCOPY_COPY_KERNELS(STREAMCOPY_DECLARE)
STREAMCOPY_ADD_KERNELS(STREAMCOPY_DECLARE)
#undef STREAMCOPY_DECLARE

}  // namespace streamcopy::detail
