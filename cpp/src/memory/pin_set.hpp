#pragma once

#include "driver/pins.hpp"

#include <streamcopy/transfer.hpp>

namespace streamcopy::detail {

/// Claims on the pins that cover one range. Those that nobody claims are unpinned when the caches
/// are emptied, or once the GPUs are idle.
class pin_set : immovable {
 public:
  /// If it throws, what it had pinned is undone, at once if that is allowed.
  pin_set(const void* data, std::size_t nbytes, owner held);
  ~pin_set() { give_up(); }

  /// See `registration::close`.
  void close();

 private:
  void give_up() noexcept;
  void wait_until_unused(const pin& claimed) const;

  owner held_;
  std::vector<pin_ptr> claimed_;
};

/// Unpins what nobody claims or uses between two addresses. It needs a `blocking_permit`.
void unpin_unclaimed(std::uintptr_t begin = 0, std::uintptr_t end = UINTPTR_MAX);

}  // namespace streamcopy::detail
