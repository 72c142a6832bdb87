#pragma once

#include "memory/host_memory.hpp"
#include "support/basics.hpp"

#include <vector>

namespace streamcopy::detail {

/// A range of bytes in pinned memory. A large one is in parts, so that one can be pinned while
/// those before it are being filled.
class stash_memory : immovable {
 public:
  /// Enough for 16 threads to share the clearing of its pages.
  static constexpr std::size_t part_bytes = 512 * mib;

  /// Only before any of it is pinned.
  void resize(std::size_t nbytes) noexcept { nbytes_ = nbytes; }

  [[nodiscard]] std::size_t pinned_bytes() const noexcept { return pinned_bytes_; }

  /// The last part takes what is left, since a short one would be slow to pin.
  void pin_next_part() {
    const std::size_t left = nbytes_ - pinned_bytes_;
    const std::size_t nbytes = left < part_bytes + (part_bytes / 2) ? left : part_bytes;
    parts_.push_back(allocate_pinned_block(nbytes, slab_size::exact));
    pinned_bytes_ += nbytes;
  }

  /// From a pinned offset to the end of its part.
  [[nodiscard]] std::span<std::byte> from(std::size_t offset) const noexcept {
    const std::size_t part = std::min(offset / part_bytes, parts_.size() - 1);
    const std::size_t end = part + 1 < parts_.size() ? (part + 1) * part_bytes : pinned_bytes_;
    return {parts_[part].data() + (offset - (part * part_bytes)), end - offset};
  }

  [[nodiscard]] std::vector<const std::byte*> addresses() const {
    std::vector<const std::byte*> all;
    all.reserve(parts_.size());
    for (const block& each : parts_) all.push_back(each.data());
    return all;
  }

 private:
  std::size_t nbytes_{};
  std::size_t pinned_bytes_{};
  std::vector<block> parts_;
};

}  // namespace streamcopy::detail
