#pragma once

#include "driver/pins.hpp"

#include <streamcopy/transfer.hpp>

namespace streamcopy::detail {

/// Claims on the pins that cover one range. Those that nobody claims are kept for reuse, up to
/// `pinned_cache`, since unpinning waits for the GPU.
class pin_set : immovable {
 public:
  /// If it throws, what it had pinned is undone, at once if that is allowed.
  pin_set(const void* data, std::size_t nbytes, owner held, pinned_for purpose);
  ~pin_set() { give_up(); }

  /// See `registration::close`.
  void close();

  /// Whether `unregister` has ended it.
  [[nodiscard]] bool ended() const noexcept;

 private:
  void claim(const pin_request& asked);
  void give_up() noexcept;
  void wait_until_unused() const;

  byte_span range_;
  owner held_;
  std::vector<pin_ptr> claimed_;
};

/// Unpins what nobody claims or uses. It needs a `blocking_permit`. Returns whether calls still use
/// some of the rest.
bool unpin_unclaimed(byte_span within = {0, UINTPTR_MAX});

/// Unpins what nobody claims, if that exceeds `pinned_cache`. It may wait for our calls, so the
/// caller may not be in one.
void keep_unclaimed_pins_bounded();

}  // namespace streamcopy::detail
