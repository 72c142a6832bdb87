#include "memory/pin_set.hpp"

#include "driver/wait_gate.hpp"
#include "memory/caches.hpp"
#include "support/config.hpp"
#include "support/message.hpp"
#include "support/waiting.hpp"
#include "sync/background.hpp"

#include <streamcopy/device.hpp>
#include <streamcopy/registration.hpp>

namespace streamcopy {
namespace detail {
namespace {

class dropped_pins final : public cache {
 public:
  dropped_pins() { enlist(); }

  void empty(freeing how) override {
    if (how == freeing::blocking) unpin_unclaimed();
  }

  bool tidy() override {
    return !unclaimed_pins().empty() && when_idle([] { unpin_unclaimed(); });
  }
};

[[noreturn]] void refuse_behind_wait() {
  refuse("unpinning waits for the GPU, and a memory wait or a stall is pending; close the ",
         "registration after that has ended, or drop it");
}

}  // namespace

void unpin_unclaimed(std::uintptr_t begin, std::uintptr_t end) {
  for (const pin_ptr& each : unclaimed_pins()) {
    if (each->end <= begin || each->begin >= end) continue;
    if (try_to_unpin(*each, 0) == unpinning::done) release_later({&each->held, 1});
  }
}

pin_set::pin_set(const void* data, std::size_t nbytes, owner held) : held_{std::move(held)} {
  const std::uintptr_t begin = address_of(data);
  const std::uintptr_t end = begin + nbytes;
  if (nbytes > 0 && (data == nullptr || end < begin)) {
    refuse("buffer has ", nbytes, " bytes at the address ", data, "; pass real memory");
  }
  immortal<dropped_pins>();
  const std::size_t chunk_bytes = configured(setting::register_chunk);
  try {
    interrupt_poll interrupt;
    for (std::uintptr_t at = begin; at < end; interrupt()) {
      at = claim_pin(at, at + std::min(chunk_bytes, end - at), held_, claimed_);
    }
  } catch (...) {
    give_up();
    destroy_relaxed([&] {
      if (const blocking_permit permit; permit) unpin_unclaimed(begin, end);
    });
    throw;
  }
}

void pin_set::give_up() noexcept {
  if (claimed_.empty() || forked_after_use()) return;
  for (const pin_ptr& each : std::exchange(claimed_, {})) give_up_claim(*each);
  tidy_soon();
}

void pin_set::wait_until_unused(const pin& claimed) const {
  const relaxed_mode relaxed;
  // What has ended or was destroyed takes a moment to pass through the background threads.
  constexpr std::chrono::milliseconds grace{500};
  for (backoff waiting; !has_other_claims(claimed); waiting.pause()) {
    collect_all();
    if (!claimed.used_by_calls() && !claimed.used_by_graphs() && !wait_is_pending()) return;
    if (waiting.waited() < grace) continue;
    if (claimed.used_by_graphs()) {
      refuse("a graph copies from or to this memory; destroy the graph before you close the ",
             "registration, or drop that");
    }
    if (wait_is_pending()) refuse_behind_wait();
  }
}

void pin_set::close() {
  static_cast<void>(driver());
  for (const pin_ptr& each : claimed_) wait_until_unused(*each);  // So that all or none go.
  while (!claimed_.empty()) {
    pin& last = *claimed_.back();
    wait_until_unused(last);
    const blocking_permit permit;
    if (!permit && !has_other_claims(last)) continue;
    const unpinning outcome = permit ? try_to_unpin(last, 1) : unpinning::claimed_by_others;
    if (outcome == unpinning::in_use) continue;
    if (outcome == unpinning::claimed_by_others) {
      give_up_claim(last);
      tidy_soon();
    } else {
      last.held.reset();
    }
    claimed_.pop_back();
  }
}

}  // namespace detail

registration::registration() noexcept = default;
registration::registration(registration&&) noexcept = default;
registration& registration::operator=(registration&&) noexcept = default;
registration::~registration() = default;

registration::registration(const void* data, std::size_t nbytes, owner held)
    : pins_{std::make_unique<detail::pin_set>(data, nbytes, std::move(held))} {}

void registration::close() {
  if (pins_) pins_->close();
  pins_.reset();
}

}  // namespace streamcopy
