#pragma once

#include "api/stash_steps.hpp"
#include "memory/stash_memory.hpp"

#include <array>

// How a stash's chunks get from pinned memory to the device, where they are decoded.
namespace streamcopy::detail {

/// Where chunks wait on the device to be decoded. They cross the link on its own stream, while the
/// stream that it serves decodes earlier ones.
///
/// The stashes that are restored on one stream share it, and it goes with the last of them.
class chunk_ring : immovable {
 public:
  struct give_back {
    std::shared_ptr<chunk_ring> ring;

    void operator()(chunk_ring*) const noexcept { ring->in_use_ = false; }
  };

  explicit chunk_ring(const stream_call& call) : served_{call.timeline()}, link_{call.device()} {}

  /// One for the call's stream, which no other call is using.
  static std::unique_ptr<chunk_ring, give_back> take(const stream_call& call);

  void upload_and_decode(const codec_chunk& chunk, const std::shared_ptr<stash_memory>& memory,
                         const transfer& taken, codec_launcher& codec);

 private:
  timeline_ptr served_;
  stream link_;
  std::array<std::pair<buffer, transfer>, 3> buffers_;
  std::size_t uploaded_{};
  std::atomic<bool> in_use_{true};
};

/// For a stream that captures. Its chunks take turns in one buffer, which the graph holds.
void capture_upload_and_decode(const codec_chunk& chunk, const stash_memory& memory,
                               stream_call& call, codec_launcher& codec);

}  // namespace streamcopy::detail
