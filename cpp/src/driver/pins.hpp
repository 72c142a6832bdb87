#pragma once

#include "driver/context.hpp"

#include <atomic>
#include <memory>
#include <vector>

// The host ranges that we have registered. The driver refuses a copy that spans two, so there is a
// seam wherever one follows another.
namespace streamcopy::detail {

/// One registration with the driver.
struct pin {
  std::uintptr_t begin{};
  std::uintptr_t end{};
  std::shared_ptr<const void> held{};
  bool read_only{};
  // The rest is the table's.
  bool usable{};
  std::size_t claims{1};
  std::atomic<std::size_t> calls{};
  std::atomic<std::size_t> graphs{};
};

using pin_ptr = std::shared_ptr<pin>;

/// Claims the pin that has `begin`, or else registers from there to `end` or to the next pin.
/// Returns where it got to. `claimed` gets nothing for memory that other code has pinned.
std::uintptr_t claim_pin(std::uintptr_t begin, std::uintptr_t end,
                         const std::shared_ptr<const void>& held, std::vector<pin_ptr>& claimed);

void give_up_claim(pin& claimed) noexcept;
[[nodiscard]] bool has_other_claims(const pin& claimed);

enum class unpinning : std::uint8_t { done, in_use, claimed_by_others };

/// Unregisters it unless a call or a graph uses it, or it has more than `own_claims`. That waits
/// for the GPU and holds up other threads, so it needs a `blocking_permit`.
[[nodiscard]] unpinning try_to_unpin(pin& claimed, std::size_t own_claims);

[[nodiscard]] std::vector<pin_ptr> unclaimed_pins();

/// What our pins are to a range.
struct pinned_span {
  enum class state : std::uint8_t { not_ours, pinned, unusable };

  state found{};
  std::uintptr_t begin{};
  std::uintptr_t end{};
  bool has_seams{};
};

/// The stream's call then holds those that it is to use.
[[nodiscard]] pinned_span use_pins(const stream_scope& user, std::uintptr_t address,
                                   std::size_t nbytes, bool writes);

[[nodiscard]] bool any_seams() noexcept;

/// The bytes before the range's first seam, or all of them.
[[nodiscard]] std::size_t bytes_before_seam(const void* data, std::size_t nbytes);

}  // namespace streamcopy::detail
