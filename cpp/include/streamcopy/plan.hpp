#pragma once

#include <cstddef>
#include <cstdint>

namespace streamcopy {

enum class route : std::uint8_t { none, plain, batch_overlap, batch };

struct stream_facts {
  bool legacy{};
  bool capturing{};
};

struct policy {
  bool use_batch{true};  ///< False also when the driver has no batch call.
  std::size_t overlap_threshold{131072};
};

/// The rule. Every contiguous copy that reaches the driver goes through it.
constexpr route choose_route(std::size_t nbytes, stream_facts stream, policy rules) noexcept {
  if (nbytes == 0) return route::none;
  if (!rules.use_batch || stream.legacy) return route::plain;
  if (stream.capturing) return route::plain;  // A graph cannot record a batch call.
  return nbytes <= rules.overlap_threshold ? route::batch_overlap : route::batch;
}

enum class api : std::uint8_t { none, memcpy_async, memcpy_batch_async, kernel };

/// What a call would do. For a staged or batched call, it describes the first driver call.
struct explanation {
  streamcopy::api api{};
  bool prefer_overlap{};
  bool staged{};
  const char* reason{""};
};

using plan = explanation;  ///< Deprecated: its name in 0.2.

}  // namespace streamcopy
