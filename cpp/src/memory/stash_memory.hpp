#pragma once

#include "memory/device_memory.hpp"
#include "memory/host_memory.hpp"
#include "support/basics.hpp"

#include <vector>

namespace streamcopy::detail {

/// A range of bytes in pinned or device memory. A large pinned one is in parts, so that one can be
/// pinned while those before it are being filled.
class stash_memory : immovable {
 public:
  /// Enough for 16 threads to share the clearing of its pages.
  static constexpr std::size_t part_bytes = 512 * mib;

  /// Only before any of it is ready.
  void resize(std::size_t nbytes) noexcept { nbytes_ = nbytes; }

  /// Makes all of it ready. Each call that uses it must hold it.
  void allocate_on_device(stream_call& call) {
    on_device_ = allocate_on(call, nbytes_);
    ready_bytes_ = nbytes_;
  }

  [[nodiscard]] const allocation* on_device() const noexcept { return on_device_.get(); }

  [[nodiscard]] std::size_t ready_bytes() const noexcept { return ready_bytes_; }

  /// The last part takes what is left, since a short one would be slow to pin.
  void pin_next_part() {
    const std::size_t left = nbytes_ - ready_bytes_;
    const std::size_t nbytes = left < part_bytes + (part_bytes / 2) ? left : part_bytes;
    parts_.push_back(allocate_pinned_block(nbytes, slab_size::exact));
    ready_bytes_ += nbytes;
  }

  /// From an offset that is ready to the end of its part.
  [[nodiscard]] std::span<std::byte> from(std::size_t offset) const noexcept {
    if (on_device_) return {on_device_->memory.data() + offset, nbytes_ - offset};
    const std::size_t part = std::min(offset / part_bytes, parts_.size() - 1);
    const std::size_t end = part + 1 < parts_.size() ? (part + 1) * part_bytes : ready_bytes_;
    return {parts_[part].data() + (offset - (part * part_bytes)), end - offset};
  }

  [[nodiscard]] std::vector<const std::byte*> pinned_addresses() const {
    std::vector<const std::byte*> all;
    all.reserve(parts_.size());
    for (const block& each : parts_) all.push_back(each.data());
    return all;
  }

 private:
  std::size_t nbytes_{};
  std::size_t ready_bytes_{};
  std::vector<block> parts_;
  std::shared_ptr<allocation> on_device_;
};

}  // namespace streamcopy::detail
