#pragma once

#include "layout/layout.hpp"
#include "plan/facts.hpp"
#include "support/memory_facts.hpp"
#include "support/reserve.hpp"

#include <streamcopy/batch.hpp>

#include <bit>
#include <optional>
#include <vector>

namespace streamcopy::detail {

/// The most runs of views that a call turns into a piece each.
inline constexpr std::size_t most_runs_as_pieces = 16 * mib;

/// A non-empty piece, and the allocations that it lies in.
struct located_piece {
  piece what;
  const memory_facts* dst;
  const memory_facts* src;
};

/// All that the choice of a route needs to know of some pieces.
struct batch_shape {
  std::size_t count{};
  std::size_t total_bytes{};
  std::size_t first_bytes{};
  bool reachable{true};
  bool from_host{};
  bool to_host{};

  void add_memory(const memory_facts& dst, const memory_facts& src, int device) noexcept {
    reachable = reachable && dst.reachable_from(device) && src.reachable_from(device);
    from_host = from_host || on_host(src.kind);
    to_host = to_host || on_host(dst.kind);
  }
  [[nodiscard]] bool crosses_link() const noexcept { return from_host || to_host; }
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
  [[gnu::always_inline, gnu::flatten]] void add(const located_piece& next) {
    shape_.total_bytes += next.what.nbytes;
    skew_ |= address_of(next.what.dst) ^ address_of(next.what.src);
    if (same_memory_as_last(next)) {
      piece& last = pieces_.back().what;
      if (address_of(last.dst) + last.nbytes == address_of(next.what.dst) &&
          address_of(last.src) + last.nbytes == address_of(next.what.src)) {
        last.nbytes += next.what.nbytes;
        longest_bytes_ = std::max(longest_bytes_, last.nbytes);
        return;
      }
    } else {
      shape_.add_memory(*next.dst, *next.src, device_);
    }
    longest_bytes_ = std::max(longest_bytes_, next.what.nbytes);
    // Inlined and field by field: a wide load of what was just stored in parts stalls the CPU.
    located_piece& added = pieces_.emplace_back();
    added.what.dst = next.what.dst;
    added.what.src = next.what.src;
    added.what.nbytes = next.what.nbytes;
    added.dst = next.dst;
    added.src = next.src;
  }

  /// A short cut for a stretch of a long table: all of it, if each piece lies in the allocations of
  /// the last, and none is empty or could be merged. Returns the bytes added, or else zero.
  std::size_t add_alike(std::span<const piece> stretch);

  [[nodiscard]] const std::vector<located_piece>& pieces() const noexcept { return pieces_; }

  [[nodiscard]] std::size_t longest_bytes() const noexcept { return longest_bytes_; }
  /// The bits in which some piece's two addresses differ.
  [[nodiscard]] std::uintptr_t skew() const noexcept { return skew_; }

  [[nodiscard]] batch_shape shape() const noexcept {
    batch_shape whole = shape_;
    whole.count = pieces_.size();
    whole.first_bytes = pieces_.empty() ? 0 : pieces_.front().what.nbytes;
    return whole;
  }

 private:
  int device_;
  std::vector<located_piece> pieces_;
  batch_shape shape_;
  std::size_t longest_bytes_{};
  std::uintptr_t skew_{};
};

/// The route that some pieces take: the kernel, the batch call, or a loop. None if there are none.
[[nodiscard]] plan plan_pieces(const batch_shape& batch, kernel_use wish, const call_facts& facts);

/// The host range, if pieces that take the kernel had better cross the link as that one range.
[[nodiscard]] std::optional<byte_range> range_to_bounce(const direct_batch& batch,
                                                        const call_facts& facts);

/// The most bytes for one warp, so that a few large pieces still occupy many warps.
[[nodiscard]] constexpr std::size_t segment_bytes(std::size_t total_bytes) noexcept {
  return std::clamp(std::bit_floor(total_bytes / 4096), 4 * kib, 64 * kib);
}

}  // namespace streamcopy::detail
