#pragma once

#include "driver/pointers.hpp"
#include "lifetime/guard.hpp"
#include "support/reserve.hpp"

#include <streamcopy/batch.hpp>

#include <vector>

namespace streamcopy::detail {

/// A non-empty piece, and the allocations that it lies in.
struct located_piece {
  piece what;
  const memory_facts* dst;
  const memory_facts* src;
};

/// Pieces that the driver or the kernel can take as they are.
class direct_batch {
 public:
  explicit direct_batch(int device) : device_{device} {}

  void reserve(std::size_t count) { reserve_table(pieces_, count); }

  [[nodiscard]] bool same_memory_as_last(const located_piece& next) const noexcept {
    return !pieces_.empty() && pieces_.back().dst == next.dst && pieces_.back().src == next.src;
  }

  /// Extends the last piece if this one follows it on both sides, within the same allocations.
  [[gnu::always_inline]] void add(const located_piece& next) {
    total_bytes_ += next.what.nbytes;
    if (same_memory_as_last(next)) {
      piece& last = pieces_.back().what;
      if (address_of(last.dst) + last.nbytes == address_of(next.what.dst) &&
          address_of(last.src) + last.nbytes == address_of(next.what.src)) {
        last.nbytes += next.what.nbytes;
        return;
      }
    } else {
      reachable_ =
          reachable_ && next.dst->reachable_from(device_) && next.src->reachable_from(device_);
      from_host_ = from_host_ || on_host(next.src->kind);
      to_host_ = to_host_ || on_host(next.dst->kind);
    }
    // Inlined and field by field: a wide load of what was just stored in parts stalls the CPU.
    located_piece& added = pieces_.emplace_back();
    added.what.dst = next.what.dst;
    added.what.src = next.what.src;
    added.what.nbytes = next.what.nbytes;
    added.dst = next.dst;
    added.src = next.src;
  }

  [[nodiscard]] const std::vector<located_piece>& pieces() const noexcept { return pieces_; }
  [[nodiscard]] std::size_t total_bytes() const noexcept { return total_bytes_; }
  [[nodiscard]] bool reachable() const noexcept { return reachable_; }
  [[nodiscard]] bool from_host() const noexcept { return from_host_; }
  [[nodiscard]] bool to_host() const noexcept { return to_host_; }

 private:
  int device_;
  std::vector<located_piece> pieces_;
  std::size_t total_bytes_{};
  bool reachable_{true};
  bool from_host_{};
  bool to_host_{};
};

/// The route that a non-empty batch takes: the kernel, the batch call, or a loop.
[[nodiscard]] plan plan_direct(const direct_batch& batch, kernel_use wish,
                               const stream_scope& stream);

void queue_direct(guard& call, const direct_batch& batch, kernel_use wish);

/// For `kernel_use::always`: throws unless the kernel is ready.
void require_kernel(const stream_scope& stream);

}  // namespace streamcopy::detail
