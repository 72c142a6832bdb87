#pragma once

#include "execute/run.hpp"
#include "plan/stash.hpp"

#include <map>

// The calls that a stash is made of. They hold nothing and follow no operand's history: the call
// around them does both.
namespace streamcopy::detail {

/// The views that a stash reads, or that it is restored to.
struct stash_operands {
  /// Throws for bad input.
  stash_operands(std::span<const view> given, side which, stream_call& call);

  std::vector<view> views;
  std::vector<bool> kernels_reach;  ///< For each, whether the codec can work on it in place.
  buffer_uses uses;
};

/// Copies between ranges of views and contiguous memory, in as few calls as their layouts allow.
class range_copies {
 public:
  /// `role` is that of the views.
  range_copies(const stream_call& around, side role) : around_{around}, role_{role} {}

  void add(const view& whole, std::size_t begin, std::size_t nbytes, std::byte* contiguous);

  [[nodiscard]] bool empty() const noexcept { return batches_.empty() && strided_.empty(); }

  /// Queues those that were added since it last did.
  void queue();

 private:
  const stream_call& around_;
  side role_;
  std::map<read_mode, std::pair<std::vector<destination>, std::vector<view>>> batches_;
  std::vector<std::pair<view, view>> strided_;
};

/// Runs the codec's kernels, which must be loaded. A range that they cannot reach passes through
/// scratch memory.
class codec_launcher {
 public:
  codec_launcher(stream_call& around, const stash_operands& operands)
      : around_{around}, operands_{operands} {}

  /// `block_bytes` is in pinned memory.
  void measure(const codec_chunk& chunk, unsigned* block_bytes);
  void encode(const codec_chunk& chunk, std::byte* dst);

  /// The chunk is in device memory. Several are queued in one call.
  void add_decode(const codec_chunk& chunk, const std::byte* src);
  transfer queue_decodes(buffer_id read = {});

 private:
  kernels::codec_arguments locate(const codec_chunk& chunk, range_copies& detours);
  transfer launch(const plan& steps) const;

  stream_call& around_;
  const stash_operands& operands_;
  std::byte* scratch_{};
  plan decodes_;
  range_copies after_decodes_{around_, side::dst};
};

}  // namespace streamcopy::detail
