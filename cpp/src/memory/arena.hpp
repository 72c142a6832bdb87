#pragma once

#include "driver/allocations.hpp"
#include "support/basics.hpp"
#include "support/block.hpp"

#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

namespace streamcopy::detail {

/// Hands out 256-byte-aligned ranges of slabs that its owner gets from the driver. The tightest
/// free range goes first, so unused slabs stay unused. A slab above the usual size goes whole, to a
/// request of at least half of it. It never touches the memory.
class arena : immovable {
 public:
  static constexpr std::size_t alignment = 256;
  /// From here on a slab is as large as its request, in whole huge pages.
  static constexpr std::size_t exact_from_bytes = 256 * mib;

  using range = std::span<std::byte>;

  explicit arena(std::size_t usual_slab_bytes) : usual_slab_bytes_{usual_slab_bytes} {}

  /// Empty if nothing fits.
  [[nodiscard]] range take(std::size_t nbytes);

  /// The size of slab to add for a request that did not fit.
  [[nodiscard]] std::size_t slab_bytes_for(std::size_t nbytes,
                                           slab_size size = slab_size::common) const noexcept;

  /// Adds a slab, and takes a range for `nbytes` from it unless that is zero.
  range add(const raw_memory& slab, std::size_t nbytes);

  /// Takes back what `take` or `add` returned.
  void give(range used);

  /// Gives up the smallest slab with nothing taken, or only the one that has `address`.
  [[nodiscard]] std::optional<raw_memory> remove_unused(bool only_mapped,
                                                        const std::byte* address = nullptr);

  [[nodiscard]] bool has_unused();

  /// Empty if there is none. It stays there for as long as `slabs_removed` does not change.
  [[nodiscard]] raw_memory slab_at(std::uintptr_t address);
  [[nodiscard]] std::size_t slabs_removed() const noexcept { return slabs_removed_; }

  [[nodiscard]] std::vector<raw_memory> slabs();
  [[nodiscard]] std::size_t capacity_bytes() const noexcept { return capacity_bytes_; }
  [[nodiscard]] std::size_t taken_bytes() const noexcept { return taken_bytes_; }

 private:
  using sized_range = std::pair<std::size_t, std::byte*>;  // Its size and its start.

  range cut(std::set<sized_range>::iterator free, std::size_t nbytes);
  void merge(range unused);
  void merge_recent();

  std::size_t usual_slab_bytes_;
  std::mutex mutex_;
  std::map<std::byte*, raw_memory> slabs_;
  std::set<sized_range> by_size_;
  std::map<std::byte*, std::byte*> by_end_;  // To the start, so that a cut keeps the key.
  std::vector<range> recent_;  // Free, but not yet merged: a loop asks for the same size again.
  std::atomic<std::size_t> capacity_bytes_{0};
  std::atomic<std::size_t> taken_bytes_{0};
  std::atomic<std::size_t> slabs_removed_{0};
};

}  // namespace streamcopy::detail
