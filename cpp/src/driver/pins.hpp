#pragma once

#include "driver/context.hpp"
#include "support/owners.hpp"

#include <atomic>
#include <memory>
#include <set>
#include <vector>

// The host ranges that we have registered. The driver refuses a copy that spans two, so a copy is
// cut at each registration boundary: where one range follows another.
//
// The driver unpins only a whole range, and later than it is asked for. So bytes count as pinned
// only while an open registration claims them.
namespace streamcopy::detail {

struct byte_span {
  std::uintptr_t begin{};
  std::uintptr_t end{};

  auto operator<=>(const byte_span&) const = default;
};

enum class pinned_for : std::uint8_t { program, pool };

/// One registration with the driver.
struct pin {
  std::uintptr_t begin{};
  std::uintptr_t end{};
  std::shared_ptr<const void> held{};
  pinned_for purpose{};
  bool read_only{};
  // The rest is the table's.
  bool usable{};
  std::atomic<bool> freed{};  ///< Its address may be other memory's by now.
  std::multiset<byte_span>
      claims{};  ///< The whole range of each open registration that has some of it.
  // A call or a graph that uses it holds a copy of one of these.
  const owner call_token{quick_owner(this, nullptr)};
  const owner graph_token{quick_owner(this, nullptr)};

  [[nodiscard]] std::size_t nbytes() const noexcept { return end - begin; }
  [[nodiscard]] bool used_by_calls() const noexcept { return call_token.use_count() > 1; }
  [[nodiscard]] bool used_by_graphs() const noexcept { return graph_token.use_count() > 1; }
};

using pin_ptr = std::shared_ptr<pin>;

struct pin_request {
  byte_span whole;
  std::shared_ptr<const void> held;
  pinned_for purpose;
};

/// Claims the pin that has the start of `next_part`, or else registers that part as far as the next
/// pin. Returns where it got to. `claimed` gets nothing for memory that other code has pinned.
std::uintptr_t claim_pin(byte_span next_part, const pin_request& asked,
                         std::vector<pin_ptr>& claimed);

void give_up_claim(pin& claimed, byte_span whole) noexcept;
[[nodiscard]] bool is_claimed(const pin& entry);
[[nodiscard]] bool has_other_claims(const pin& claimed);

/// Ends all claims on the program's pins in a range. Nothing uses those pins again.
void mark_as_freed(byte_span range);

/// Unregisters it unless it is claimed, or a call or a graph uses it. That waits for the GPU and
/// holds up other threads, so it needs a `blocking_permit`.
[[nodiscard]] bool try_to_unpin(pin& entry);

[[nodiscard]] std::vector<pin_ptr> unclaimed_pins(byte_span within);
[[nodiscard]] std::size_t unclaimed_bytes() noexcept;

/// All that is pinned for the program's registrations, open or not.
[[nodiscard]] std::size_t registered_bytes() noexcept;

/// It changes whenever a pin or a claim does.
[[nodiscard]] std::uint64_t pin_changes() noexcept;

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
