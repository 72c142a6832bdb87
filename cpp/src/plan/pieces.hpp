#pragma once

#include "plan/plan.hpp"
#include "support/basics.hpp"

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
  [[nodiscard]] traffic kind() const noexcept { return traffic_between(to_host, from_host); }
};

/// The route that some pieces take: the kernel, the batch call, or a loop.
[[nodiscard]] explanation choose_piece_route(const batch_shape& batch, const call_facts& facts);

/// Pieces that the driver or the kernel can take as they are. Each side is in one slot.
class direct_batch {
 public:
  explicit direct_batch(int device) : device_{device} {}

  void reserve(std::size_t count) { reserve_table(pieces_, count); }

  [[nodiscard]] bool same_memory_as_last(const located_piece& next) const noexcept {
    return dst_ == next.dst && src_ == next.src;
  }

  /// Extends the last piece if this one follows it on both sides, within the same allocations.
  [[gnu::always_inline, gnu::flatten]] void add(const located_piece& next) {
    shape_.total_bytes += next.what.nbytes;
    skew_ |= address_of(next.what.dst) ^ address_of(next.what.src);
    if (same_memory_as_last(next)) {
      piece& last = pieces_.back();
      if (address_of(last.dst) + last.nbytes == address_of(next.what.dst) &&
          address_of(last.src) + last.nbytes == address_of(next.what.src)) {
        last.nbytes += next.what.nbytes;
        longest_bytes_ = std::max(longest_bytes_, last.nbytes);
        return;
      }
    } else {
      change_memory(next.dst, next.src);
    }
    longest_bytes_ = std::max(longest_bytes_, next.what.nbytes);
    // Inlined and field by field: a wide load of what was just stored in parts stalls the CPU.
    piece& added = pieces_.emplace_back();
    added.dst = next.what.dst;
    added.src = next.what.src;
    added.nbytes = next.what.nbytes;
  }

  /// A short cut for a stretch of a long table: all of it, if each piece lies in the allocations of
  /// the last, and none is empty or could be merged. Returns the bytes added, or else zero.
  std::size_t add_alike(std::span<const piece> stretch);

  /// Adds its steps to a plan, which takes the pieces.
  void move_into(plan& out, const call_facts& facts) &&;

 private:
  /// From a piece on, what a kernel adds to each side's addresses.
  struct device_offsets {
    std::size_t first{};
    std::uintptr_t dst{};
    std::uintptr_t src{};
  };

  void change_memory(const memory_facts* dst, const memory_facts* src);
  [[nodiscard]] std::optional<byte_range> dense_host_range(const call_facts& facts) const;
  void plan_windows(plan& out, byte_range range, const call_facts& facts);
  void plan_kernel(plan& out, std::vector<piece> pieces, const memory_facts& dst,
                   const memory_facts& src, traffic kind, const call_facts& facts) const;

  int device_;
  std::vector<piece> pieces_;
  const memory_facts* dst_{};  // Of the last piece.
  const memory_facts* src_{};
  bool one_dst_allocation_{true};
  bool one_src_allocation_{true};
  std::vector<device_offsets> offsets_;
  batch_shape shape_;
  std::size_t longest_bytes_{};
  std::uintptr_t skew_{};  // The bits in which some piece's two addresses differ.
};

/// Adds the steps for pieces whose host sides share staging blocks. `padded` allows gaps of under
/// 256 bytes between an upload's destinations to be overwritten.
void plan_packed(plan& out, std::span<const located_piece> pieces, side staged, bool padded,
                 const call_facts& facts);

}  // namespace streamcopy::detail
