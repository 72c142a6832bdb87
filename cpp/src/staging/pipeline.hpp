#pragma once

#include "staging/byte_copy.hpp"
#include "staging/pool.hpp"
#include "staging/workers.hpp"

namespace streamcopy::detail {

/// A call's bytes, cut into chunks that each pass through one staging block.
class staged_work : immovable {
 public:
  virtual ~staged_work() = default;

  [[nodiscard]] virtual std::size_t nbytes() const = 0;
  [[nodiscard]] virtual std::size_t chunks() const = 0;
  [[nodiscard]] virtual std::size_t block_bytes(std::size_t chunk) const = 0;

  /// Starts filling the block for an upload, or emptying it for a download.
  [[nodiscard]] virtual task_group start_host_side(std::size_t chunk, std::byte* block,
                                                   cache_use how) const = 0;

  /// Queues the copy between the block and the device.
  virtual void queue_device_side(std::size_t chunk, const staging_block& block) const = 0;
};

/// Returns when the source has been read. Chunks are filled while earlier ones fly.
void run_upload(guard& call, const staged_work& work, last_resort otherwise);

/// Returns when the destination is complete.
void run_download(guard& call, const staged_work& work, last_resort otherwise);

}  // namespace streamcopy::detail
