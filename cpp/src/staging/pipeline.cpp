#include "staging/pipeline.hpp"

#include "support/config.hpp"
#include "support/waiting.hpp"

#include <algorithm>
#include <deque>

// Only a call with no block in hand may wait for one. Two calls that each held a block and waited
// for another could use up the budget between them.
namespace streamcopy::detail {
namespace {

// The link writes slowly to lines that are still in a worker's cache, so blocks are not reused
// soon.
constexpr std::size_t download_window = 8;

struct stage {
  std::size_t chunk{};
  staging_block block;
  transfer landed;
  task_group host_side;  // Last, so that it is joined before the block goes.
};

}  // namespace

std::size_t chunk_bytes_for(std::size_t nbytes) {
  const std::size_t eighth = round_up(nbytes / 8, 64 * kib);
  return std::min(std::max(eighth, 256 * kib), configured(setting::chunk_size));
}

void run_upload(guard& call, const staged_work& work) {
  interrupt_poll interrupt;
  std::deque<stage> filling;
  for (std::size_t next = 0; next < work.chunks() || !filling.empty(); interrupt()) {
    // With a second chunk posted, the workers go on while this thread talks to the driver.
    for (; next < work.chunks() && filling.size() < 2; ++next) {
      const auto acquire = filling.empty() ? acquire_staging : try_acquire_staging;
      staging_block block = acquire(call, work.block_bytes(next));
      if (!block) break;
      stage& added = filling.emplace_back(stage{next, std::move(block), {}, {}});
      added.host_side = work.start_host_side(next, added.block.data.get());
    }
    stage& oldest = filling.front();
    oldest.host_side.join();
    call.attach(oldest.block.data);
    work.queue_device_side(call, oldest.chunk, oldest.block);
    if (oldest.chunk + 1 < work.chunks()) call.end_step();
    filling.pop_front();
  }
}

void run_download(guard& call, const staged_work& work) {
  interrupt_poll interrupt;
  std::deque<stage> flying;
  std::deque<stage> emptying;
  for (std::size_t next = 0; next < work.chunks() || !flying.empty(); interrupt()) {
    for (; next < work.chunks() && flying.size() < download_window; ++next) {
      staging_block block = try_acquire_staging(call, work.block_bytes(next));
      if (!block && !flying.empty()) break;
      if (!block) {
        emptying.clear();
        block = acquire_staging(call, work.block_bytes(next));
      }
      call.attach(block.data);
      work.queue_device_side(call, next, block);
      flying.push_back({next, std::move(block), call.end_step(), {}});
    }
    flying.front().landed.wait();
    stage& arrived = emptying.emplace_back(std::move(flying.front()));
    flying.pop_front();
    arrived.host_side = work.start_host_side(arrived.chunk, arrived.block.data.get());
    if (emptying.size() > 1) emptying.pop_front();
  }
}

}  // namespace streamcopy::detail
