#pragma once

#include "driver/context.hpp"
#include "support/owners.hpp"

#include <memory>
#include <vector>

// The host ranges that we have registered. The driver refuses a copy that spans two, so a copy is
// cut at each registration boundary: where one range follows another.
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
  // A call or a graph that uses it holds a copy of one of these.
  const owner call_token{quick_owner(this, nullptr)};
  const owner graph_token{quick_owner(this, nullptr)};

  [[nodiscard]] bool used_by_calls() const noexcept { return call_token.use_count() > 1; }
  [[nodiscard]] bool used_by_graphs() const noexcept { return graph_token.use_count() > 1; }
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

/// The pins under a call's operands.
struct registration_uses {
  bool for_graph{};
  bool crosses_boundaries{};
  owner_list tokens;
};

/// What our pins are to a range.
struct pinned_span {
  enum class state : std::uint8_t { not_ours, pinned, unusable };

  state found{};
  std::uintptr_t begin{};
  std::uintptr_t end{};
  bool has_boundaries{};
};

/// Adds to `uses` those that the call is to use.
[[nodiscard]] pinned_span use_pins(registration_uses& uses, std::uintptr_t address,
                                   std::size_t nbytes, bool writes);

/// What a kept plan knows of the pins. It keeps none of them from being unpinned.
class remembered_pins {
 public:
  /// Make it before looking at the operands, and call `remember` afterwards.
  remembered_pins() noexcept;
  void remember(const registration_uses& uses);

  /// Fills in `uses` again. False if a range has been pinned or unpinned since.
  [[nodiscard]] bool use_again(registration_uses& uses) const;

 private:
  std::uint64_t changes_;
  bool crosses_boundaries_{};
  std::vector<std::weak_ptr<const void>> tokens_;
};

[[nodiscard]] bool any_registration_boundaries() noexcept;

/// The bytes before the range's first registration boundary, or all of them.
[[nodiscard]] std::size_t bytes_before_boundary(const void* data, std::size_t nbytes);

}  // namespace streamcopy::detail
