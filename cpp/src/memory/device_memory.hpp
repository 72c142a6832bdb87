#pragma once

#include "completion/lane.hpp"

#include <memory>
#include <vector>

// Memory comes back only when no stream needs it any more, so freeing takes no stream, and an
// array can outlive the stream that it was made on.
namespace streamcopy::detail {

/// A block of the stream-ordered pool. Once the lease has ended, its stream may take the block
/// again in stream order, so a host that runs ahead of the GPU needs no more memory for that.
class lease : immovable {
 public:
  lease(std::shared_ptr<std::byte> block, std::size_t nbytes, std::shared_ptr<lane> origin);
  ~lease();

  /// Work up to `end` uses the block.
  void extend(const point& end);

 private:
  std::shared_ptr<std::byte> block_;
  std::size_t nbytes_;
  std::shared_ptr<lane> origin_;
  std::mutex mutex_;
  std::vector<point> ends_;
};

struct device_allocation {
  std::shared_ptr<std::byte> block{};  ///< Null for zero bytes.
  std::shared_ptr<lease> leased{};     ///< Null unless it is from the stream-ordered pool.
  point ready{};                       ///< Other streams may use it after this.
};

/// Whether to wait for memory to come free before throwing `out_of_memory`.
enum class patience : std::uint8_t { none, insist };

/// On the stream's device, and never part of a graph.
[[nodiscard]] device_allocation allocate_on(const stream_scope& stream, std::size_t nbytes,
                                            patience wait = patience::insist);

[[nodiscard]] std::size_t device_bytes_in_use();

/// Lets `device` reach, or no longer reach, all our memory on `peer`.
void set_memory_access(int device, int peer, bool allowed);

}  // namespace streamcopy::detail
