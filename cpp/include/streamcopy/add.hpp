#pragma once

#include <streamcopy/batch.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace streamcopy {

enum class element_type : std::uint8_t { float16, bfloat16, float32, float64, int32, int64 };

/// What one row holds. Its elements are contiguous.
struct row_format {
  element_type type{element_type::float32};
  std::size_t width{};
};

/// What a device index that is out of range does, beside having its row skipped.
enum class bad_index_policy : std::uint8_t {
  report,  ///< `transfer::wait` throws.
  fail,    ///< A device-side assertion ends the context. It is for callers that never wait.
};

struct add_options {
  bool deterministic{};  ///< The same bits on every run.
  owner held{};          ///< These three are as in `copy_options`.
  std::span<const dependency> after{};
  bool wait_producer{true};
  bad_index_policy on_bad_index{bad_index_policy::report};
};

/// Adds row `src.index[i]` to row `dst.index[i]`, with the promises of `copy`. Destinations may
/// repeat. `dst` is on the stream's device or pinned, and shares no byte with `src` or an index.
/// Host indices and a pageable source are read before the call returns; a graph reads that source
/// at each launch.
STREAMCOPY_API transfer add_rows(const rows& dst, const rows& src, row_format format,
                                 stream_ref stream, add_options options = {});

/// In the order in which they are tried. The numbers are the values of `setting::add_route`.
enum class add_route : std::uint8_t { none, grouped, bulk_reduce, vector_atomics, scalar_atomics };

struct add_plan {
  add_route route{};
  /// The GPU samples the index, and takes `grouped` instead if it finds a hot row.
  bool groups_if_hot{};
  bool staged{};  ///< The source is first copied to the device.
  /// By `add_route`: why each earlier one declined, and why `route` applies.
  std::array<const char*, 5> reasons{};
};

/// What `add_rows` would do. It queues and loads nothing, and throws what `add_rows` would throw
/// for bad input.
[[nodiscard]] STREAMCOPY_API add_plan explain_add(const rows& dst, const rows& src,
                                                  row_format format, stream_ref stream,
                                                  const add_options& options = {});

/// The route's name, a colon, and the reasons.
[[nodiscard]] STREAMCOPY_API std::string to_string(const add_plan& chosen);

}  // namespace streamcopy
