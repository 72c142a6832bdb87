#pragma once

#include "support/basics.hpp"

#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <vector>

namespace streamcopy::detail {

/// Hands out 256-byte-aligned ranges of slabs that its owner gets from the driver. The lowest free
/// address goes first, which keeps the working set small. It never touches the memory.
class arena : immovable {
 public:
  static constexpr std::size_t alignment = 256;

  explicit arena(std::size_t usual_slab_bytes) : usual_slab_bytes_{usual_slab_bytes} {}

  /// Null if nothing fits.
  [[nodiscard]] std::byte* take(std::size_t nbytes);

  /// The size of slab to add for a request that did not fit.
  [[nodiscard]] std::size_t slab_bytes_for(std::size_t nbytes) const noexcept;

  /// Adds a slab whose first `taken_bytes` are the caller's.
  void add(std::byte* base, std::size_t slab_bytes, std::size_t taken_bytes);

  void give(std::byte* data, std::size_t nbytes);

  /// Gives up the slabs with nothing taken.
  [[nodiscard]] std::vector<std::pair<std::byte*, std::size_t>> remove_unused();

  [[nodiscard]] std::size_t capacity_bytes() const noexcept { return capacity_bytes_; }
  [[nodiscard]] std::size_t taken_bytes() const noexcept { return taken_bytes_; }

 private:
  struct slab {
    std::size_t nbytes{};
    std::size_t taken{};
    std::size_t largest_free{};  // An upper bound, which spares a search.
    std::map<std::size_t, std::size_t>
        free;  // End to start, so taking from the front keeps the key.
  };

  std::size_t usual_slab_bytes_;
  std::mutex mutex_;
  std::map<std::byte*, slab> slabs_;
  std::atomic<std::size_t> capacity_bytes_{0};
  std::atomic<std::size_t> taken_bytes_{0};
};

}  // namespace streamcopy::detail
