#pragma once

#include "driver/wait_gate.hpp"
#include "memory/arena.hpp"
#include "memory/caches.hpp"
#include "support/block.hpp"

namespace streamcopy::detail {

template <class Source>
concept slab_source = requires(Source source, std::size_t nbytes, raw_memory slab) {
  { source.obtain(nbytes) } -> std::same_as<raw_memory>;
  source.release(slab);
};

/// An arena, the driver calls behind it, and ranges that give themselves back. Doing so calls no
/// CUDA function, so a range may be dropped anywhere. The pool is never destroyed.
template <slab_source Source>
class slab_pool : immovable, public block_source {
 public:
  explicit slab_pool(std::size_t usual_slab_bytes, Source source = {})
      : source_{std::move(source)}, slabs_{usual_slab_bytes} {}

  /// From the slabs that it has. Empty if none has room.
  [[nodiscard]] block take(std::size_t nbytes) { return lend(slabs_.take(nbytes)); }

  /// From a new slab. Empty if the source has none, and for zero bytes.
  [[nodiscard]] block grow(std::size_t nbytes, slab_size size = slab_size::common) {
    const raw_memory slab = source_.obtain(slabs_.slab_bytes_for(nbytes, size));
    return slab.base != nullptr ? lend(slabs_.add(slab, nbytes)) : block{};
  }

  /// Gives back unused slabs until it has at most `most_bytes`, or none that `how` allows. False if
  /// a memory wait kept it from that. With `address`, it gives back only the slab that has it.
  bool shrink_to(std::size_t most_bytes, freeing how, const std::byte* address = nullptr) {
    while (slabs_.capacity_bytes() > most_bytes && driver_usable()) {
      const blocking_permit permit{unmapping_gate};
      if (!permit && !requires { typename Source::without_the_driver; }) return false;
      const auto slab = slabs_.remove_unused(how == freeing::quiet, address);
      if (!slab) break;
      try {
        source_.release(*slab);
      } catch (const std::exception&) {
        slabs_.add(*slab, 0);
        throw;
      }
    }
    return true;
  }

  /// For `cache::tidy`.
  bool tidy(std::size_t most_idle_bytes) {
    const std::size_t needed = peak_.turn(slabs_.taken_bytes());
    const bool shrunk = shrink_to(needed + most_idle_bytes, freeing::quiet);
    return (!shrunk || needed > slabs_.taken_bytes()) && idle_bytes() > most_idle_bytes;
  }

  [[nodiscard]] arena& slabs() noexcept { return slabs_; }
  [[nodiscard]] std::size_t idle_bytes() const noexcept {
    const std::size_t taken = slabs_.taken_bytes();
    return std::max(slabs_.capacity_bytes(), taken) - taken;
  }

 private:
  block lend(arena::range taken) {
    if (taken.empty()) return {};
    peak_.note(slabs_.taken_bytes());
    return {taken, *this};
  }

  void take_back(arena::range unused) noexcept final {
    if (forked_after_use()) return;
    slabs_.give(unused);
    if constexpr (Source::tidied) tidy_soon();
  }

  Source source_;
  arena slabs_;
  recent_peak peak_;
};

}  // namespace streamcopy::detail
