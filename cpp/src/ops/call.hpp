#pragma once

#include "completion/guard.hpp"
#include "memory/buffer_state.hpp"

namespace streamcopy::detail {

struct buffer_use {
  buffer_state* buffer;  ///< May be null, for an operand that is in none.
  access how;
};

/// What a call holds and follows.
struct call_terms {
  owner held{};
  std::span<const dependency> after{};
  std::span<const buffer_use> uses{};
  follow depth{follow::everything};
  buffer_state* fills{};  ///< A new buffer that gets its first value.
};

/// A guard that also follows the history of the call's buffers, and adds the call to it. That
/// happens even if the call throws half-way.
class call : immovable {
 public:
  call(const stream_scope& stream, call_terms terms);
  ~call();

  [[nodiscard]] guard& guarded() noexcept { return guard_; }
  [[nodiscard]] const stream_scope& stream() const noexcept { return guard_.stream(); }

  transfer commit();

  /// As for `guard`: the stream has drained.
  transfer finish();

 private:
  template <class Visit>
  void for_each_use(Visit visit) const {
    for (const buffer_use& each : uses_) {
      if (each.buffer != nullptr) visit(*each.buffer, each.how);
    }
  }
  [[nodiscard]] owner all_memory() const;

  guard guard_;
  std::span<const buffer_use> uses_;
  buffer_state* fills_;
  lane::ticket began_{};
  bool ended_{};
};

}  // namespace streamcopy::detail
