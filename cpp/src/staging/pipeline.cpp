#include "staging/pipeline.hpp"

#include "support/waiting.hpp"

#include <algorithm>
#include <deque>
#include <list>
#include <optional>

// Only a call with no block in hand may wait for one. Two calls that each held a block and waited
// for another could use up the budget between them.
namespace streamcopy::detail {
namespace {

// Chunks with tasks left, so that the workers go on while the caller is in CUDA.
constexpr std::size_t posting_window = 3;
// Chunks that workers have not finished. Later ones overtake one whose worker has lost its core.
constexpr std::size_t most_unfinished = 24;
// Chunks in flight, so that a block has left the workers' caches before the link writes it again.
constexpr std::size_t download_window = 8;

struct stage {
  std::size_t chunk{};
  staging_block block;
  transfer landed;
  task_group host_side;  // Last, so that it is joined before the block goes.
};

/// Whether the stream has yet to finish the chunk that was queued before the newest.
class backlog {
 public:
  void add(transfer chunk) {
    if (!chunk.captured()) recent_.push_back(std::move(chunk));
    if (recent_.size() > depth) recent_.pop_front();
  }

  [[nodiscard]] bool exists() const { return recent_.size() == depth && !recent_.front().done(); }

 private:
  static constexpr std::size_t depth = 2;

  std::deque<transfer> recent_;
};

/// Streaming stores are the quickest for the workers, but the link reads the shared cache faster
/// than busy memory. So while the link is the one behind, chunks are written through the cache.
/// That needs enough bytes after them to push them out of the workers' own caches.
cache_use for_upload(const backlog& link, std::size_t bytes_after) {
  return {.streaming_stores = bytes_after < 8 * mib || !link.exists()};
}

using stages = std::list<stage>;

bool help_oldest(stages& all) noexcept {
  return std::ranges::any_of(all, [](stage& each) { return each.host_side.help(); });
}

std::size_t count_with_tasks_left(const stages& all) noexcept {
  return std::ranges::count_if(all, [](const stage& each) { return !each.host_side.handed_out(); });
}

}  // namespace

void run_upload(guard& call, const staged_work& work, last_resort otherwise) {
  const helpers crew{work.nbytes()};
  interrupt_poll interrupt;
  stages filling;
  backlog link;
  std::size_t bytes_left = work.nbytes();
  for (std::size_t next = 0; next < work.chunks() || !filling.empty(); interrupt()) {
    for (; next < work.chunks() && filling.size() < most_unfinished &&
           count_with_tasks_left(filling) < posting_window;
         ++next) {
      staging_block block = filling.empty()
                                ? acquire_staging(call, work.block_bytes(next), otherwise)
                                : try_acquire_staging(call, work.block_bytes(next));
      if (!block) break;
      stage& added = filling.emplace_back(stage{next, std::move(block), {}, {}});
      bytes_left -= std::min(bytes_left, work.block_bytes(next));
      added.host_side =
          work.start_host_side(next, added.block.data.get(), for_upload(link, bytes_left));
      crew.rouse();
    }
    auto full =
        std::ranges::find_if(filling, [](const stage& each) { return each.host_side.finished(); });
    if (full == filling.end()) {
      if (help_oldest(filling)) continue;
      full = filling.begin();
    }
    full->host_side.join();
    call.attach(full->block.data);
    work.queue_device_side(full->chunk, full->block);
    filling.erase(full);
    if (next < work.chunks() || !filling.empty()) link.add(call.end_step());
  }
}

void run_download(guard& call, const staged_work& work, last_resort otherwise) {
  std::optional<helpers> crew;
  interrupt_poll interrupt;
  std::deque<stage> flying;
  stages emptying;
  for (std::size_t next = 0; next < work.chunks() || !flying.empty(); interrupt()) {
    emptying.remove_if([](const stage& each) { return each.host_side.finished(); });
    if (emptying.size() >= most_unfinished) emptying.pop_front();
    for (; next < work.chunks() && flying.size() < download_window; ++next) {
      staging_block block = try_acquire_staging(call, work.block_bytes(next));
      if (!block && !flying.empty()) break;
      if (!block) {
        emptying.clear();
        block = acquire_staging(call, work.block_bytes(next), otherwise);
      }
      call.attach(block.data);
      work.queue_device_side(next, block);
      flying.push_back({next, std::move(block), call.end_step(), {}});
      if (!crew) crew.emplace(work.nbytes());  // They wake while the first chunk flies.
    }
    const bool behind = count_with_tasks_left(emptying) >= posting_window;
    if ((behind || (!emptying.empty() && !flying.front().landed.done())) && help_oldest(emptying))
      continue;
    flying.front().landed.wait();
    stage& arrived = emptying.emplace_back(std::move(flying.front()));
    flying.pop_front();
    arrived.host_side =
        work.start_host_side(arrived.chunk, arrived.block.data.get(), for_download(work.nbytes()));
    if (crew) crew->rouse();
  }
  while (help_oldest(emptying)) continue;
}

}  // namespace streamcopy::detail
