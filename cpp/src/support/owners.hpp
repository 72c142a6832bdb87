#pragma once

#include <streamcopy/detail/inline_vector.hpp>
#include <streamcopy/transfer.hpp>

#include <cstdint>

namespace streamcopy::detail {

using owner_list = inline_vector<owner, 2>;

/// Whether it came from `quick_owner`, so that any thread may drop it, under any lock.
[[nodiscard]] bool is_quick(const owner& held) noexcept;

/// What work does with a `buffer`. Waiting for a later kind also stands for an earlier one.
enum class access : std::uint8_t {
  hold,   ///< It needs the memory to stay. Later calls do not wait for it.
  table,  ///< It reads what was filled in once, so it waits for that whatever the caller says.
  watch,  ///< It waits for writes, as a memory wait does. Later calls do not wait for it either.
  read,
  unknown,  ///< The work of a consumer that has given the buffer back.
  write,
  fill,  ///< It gives a new buffer its first value.
};

class buffer_state;

struct buffer_use {
  buffer_state* buffer;
  access how;
};

struct buffer_uses : inline_vector<buffer_use, 4> {
  /// `buffer` is null for an operand that is in none.
  void add(buffer_state* buffer, access how) {
    if (buffer != nullptr) push_back({buffer, how});
  }
};

}  // namespace streamcopy::detail
