#include "memory/pin_set.hpp"

#include "driver/wait_gate.hpp"
#include "memory/caches.hpp"
#include "support/config.hpp"
#include "support/message.hpp"
#include "support/waiting.hpp"
#include "sync/background.hpp"

#include <streamcopy/device.hpp>
#include <streamcopy/error.hpp>
#include <streamcopy/memory.hpp>
#include <streamcopy/registration.hpp>

#include <algorithm>

namespace streamcopy {
namespace detail {
namespace {

// What has ended or was destroyed takes a moment to pass through the background threads.
constexpr std::chrono::milliseconds grace{500};

class dropped_pins final : public cache {
 public:
  dropped_pins() { enlist(); }

  void empty(freeing how) override {
    if (how == freeing::blocking) unpin_unclaimed();
  }
};

/// Unpins what nobody claims, as our calls let go of it, until `enough`. It gives up while a memory
/// wait is pending, and leaves what graphs use.
template <class Enough>
void unpin_until(byte_span within, Enough enough) {
  for (backoff waiting; !enough(); waiting.pause()) {
    const relaxed_mode relaxed;
    collect_all();
    const blocking_permit permit;
    if (!permit || !unpin_unclaimed(within)) return;
  }
}

}  // namespace

bool unpin_unclaimed(byte_span within) {
  bool in_use = false;
  for (const pin_ptr& each : unclaimed_pins(within)) {
    if (try_to_unpin(*each)) release_later({&each->held, 1});
    in_use = in_use || (each->used_by_calls() && !each->used_by_graphs());
  }
  return in_use;
}

void keep_unclaimed_pins_bounded() {
  unpin_until({0, UINTPTR_MAX},
              [] { return unclaimed_bytes() <= configured(setting::pinned_cache); });
}

pin_set::pin_set(const void* data, std::size_t nbytes, owner held, pinned_for purpose)
    : range_{address_of(data), address_of(data) + nbytes}, held_{std::move(held)} {
  if (nbytes > 0 && (data == nullptr || range_.end < range_.begin)) {
    refuse("buffer has ", nbytes, " bytes at the address ", data, "; pass real memory");
  }
  immortal<dropped_pins>();
  try {
    claim({range_, held_, purpose});
    if (purpose == pinned_for::program) keep_unclaimed_pins_bounded();
  } catch (...) {
    give_up();
    destroy_relaxed([&] {
      if (const blocking_permit permit; permit) unpin_unclaimed(range_);
    });
    throw;
  }
}

void pin_set::claim(const pin_request& asked) {
  const std::size_t chunk_bytes = configured(setting::register_chunk);
  bool has_made_room = asked.purpose != pinned_for::program;  // The pool does that itself.
  interrupt_poll interrupt;
  for (std::uintptr_t at = range_.begin; at < range_.end; interrupt()) {
    try {
      at = claim_pin({at, at + std::min(chunk_bytes, range_.end - at)}, asked, claimed_);
    } catch (const out_of_memory&) {
      if (std::exchange(has_made_room, true) || !trim()) throw;
    }
  }
}

void pin_set::give_up() noexcept {
  if (forked_after_use()) return;
  for (const pin_ptr& each : std::exchange(claimed_, {})) give_up_claim(*each, range_);
}

bool pin_set::ended() const noexcept {
  return std::ranges::any_of(claimed_, [](const pin_ptr& each) { return each->freed.load(); });
}

/// A call may have begun before this was made, or under another claim, so it waits for all.
void pin_set::wait_until_unused() const {
  const relaxed_mode relaxed;
  const auto is_left_to_a_graph = [](const pin_ptr& each) {
    return each->used_by_graphs() && !has_other_claims(*each);
  };
  std::vector<fence> calls = newest_fences();
  for (backoff waiting;; waiting.pause()) {
    collect_all();
    std::erase_if(calls, [](const fence& each) { return !each.pending(); });
    const bool in_graph = std::ranges::any_of(claimed_, is_left_to_a_graph);
    if (calls.empty() && !in_graph && !wait_is_pending()) return;
    if (waiting.waited() < grace) continue;
    if (in_graph) {
      refuse("a graph copies from or to this memory; destroy the graph before you close the ",
             "registration, or drop that");
    }
    if (wait_is_pending()) {
      refuse("unpinning waits for the GPU, and a memory wait or a stall is pending; close the ",
             "registration after that has ended, or drop it");
    }
  }
}

void pin_set::close() {
  static_cast<void>(driver());
  if (range_.begin == range_.end) return;
  wait_until_unused();
  const std::vector<pin_ptr> own = claimed_;
  give_up();
  // Here and not on the release thread, so that the caller may free the memory on the next line.
  for (backoff waiting; const pin_ptr& each : own) {
    for (; each->used_by_calls() && !is_claimed(*each) && !wait_is_pending(); waiting.pause()) {
      const relaxed_mode relaxed;
      collect_all();
    }
    if (const blocking_permit permit; permit && try_to_unpin(*each)) each->held.reset();
  }
  if (const blocking_permit permit; permit) unpin_unclaimed();
}

}  // namespace detail

using namespace detail;

bool unregister(const void* data, std::size_t nbytes) {
  const byte_span range{address_of(data), address_of(data) + nbytes};
  mark_as_freed(range);
  const auto gone = [&] { return unclaimed_pins(range).empty(); };
  for (backoff waiting; !gone() && waiting.waited() < grace; waiting.pause())
    unpin_until(range, gone);
  return gone();
}

registration::registration() noexcept = default;
registration::registration(registration&&) noexcept = default;
registration& registration::operator=(registration&&) noexcept = default;
registration::~registration() = default;

registration::registration(const void* data, std::size_t nbytes, owner held)
    : pins_{std::make_unique<pin_set>(data, nbytes, std::move(held), pinned_for::program)} {}

void registration::close() {
  if (pins_) pins_->close();
  pins_.reset();
}

bool registration::closed() const noexcept { return !pins_ || pins_->ended(); }

}  // namespace streamcopy
