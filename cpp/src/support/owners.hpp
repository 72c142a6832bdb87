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

class buffer_uses {
 public:
  /// `buffer` is null for an operand that is in none.
  void add(buffer_state* buffer, access how) {
    if (buffer != nullptr) listed_.emplace_back(buffer, how);
  }

  /// Adds all of a list that outlives this one, in place of any added before.
  void refer_to(const buffer_uses& others) noexcept { others_ = &others; }

  template <class Visit>
  void for_each(Visit visit) const {
    if (others_ != nullptr) others_->for_each(visit);
    for (const auto& [buffer, how] : listed_) visit(*buffer, how);
  }

 private:
  inline_vector<std::pair<buffer_state*, access>, 4> listed_;
  const buffer_uses* others_{};
};

}  // namespace streamcopy::detail
