#include "staging/pipeline.hpp"

#include "support/waiting.hpp"

#include <algorithm>
#include <atomic>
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
// So many keep all workers busy, and take about as long as those in flight.
constexpr std::ptrdiff_t chunks_a_fault_in = 64;

struct stage : immovable {
  stage(const staged_chunk& its_chunk, staging_block its_room) noexcept
      : chunk{its_chunk}, room{std::move(its_room)} {}
  ~stage() {
    if (used_by != nullptr) used_by->attach(std::move(room.memory));
  }

  const staged_chunk& chunk;
  staging_block room;
  stream_call* used_by{};  // Set while the stream may still use the block.
  transfer landed;
  task_group host_side;  // Last, so that it is joined before the block goes.
};

/// An upload's chunks that the link has yet to read.
///
/// Staging through memory moves each byte three times, which slows the link by a third. So where
/// the workers outrun the link, they stay just ahead of it, in a few blocks that the shared cache
/// keeps. They never wait for a stream that is busy with other work.
class backlog {
 public:
  explicit backlog(std::size_t call_bytes) : call_bytes_{call_bytes} {}

  /// An event lets later chunks reuse the blocks, and costs as much as a small chunk's copy.
  void add(stream_call& call, std::size_t nbytes) {
    unrecorded_bytes_ += nbytes;
    if (unrecorded_bytes_ < staging_slab_bytes) return;
    unrecorded_bytes_ = 0;
    fence end = call.record();
    if (call_bytes_ > most_slabs * staging_slab_bytes)
      slabs_.push_back(transfer_access::at(std::move(end)));
  }

  /// Whether to begin another chunk. It waits for the link only if none is being filled.
  [[nodiscard]] bool has_room(stream_call& call, std::size_t filling) {
    if (moving_ && filling == 0 && slabs_.size() >= most_slabs) {
      moving_ = slabs_.front().wait_for(std::chrono::microseconds{500});
    }
    for (; !slabs_.empty() && slabs_.front().done(); slabs_.pop_front()) {
      moving_ = true;
      call.timeline()->collect();
    }
    return !moving_ || slabs_.size() + filling < most_slabs;
  }

  [[nodiscard]] cache_use next_stores() const noexcept {
    return moving_ && slabs_.size() >= 3 ? through_shared_cache : for_upload(call_bytes_);
  }

 private:
  static constexpr std::size_t most_slabs = 8;

  std::size_t call_bytes_;
  std::size_t unrecorded_bytes_{};
  std::list<transfer> slabs_;
  bool moving_{};
};

using stages = std::list<stage>;

bool help_oldest(stages& all) noexcept {
  return std::ranges::any_of(all, [](stage& each) { return each.host_side.help(); });
}

std::size_t count_with_tasks_left(const stages& all) noexcept {
  return std::ranges::count_if(all, [](const stage& each) { return !each.host_side.handed_out(); });
}

/// Faults in the huge pages of the chunks' destinations, each on one thread. Threads that copy into
/// the same new page would each clear one, and Linux would keep only the first.
void fault_in(std::span<const staged_chunk> chunks) {
  std::vector<std::byte*> pages;
  const auto add = [&](void* dst, std::size_t nbytes) {
    const std::uintptr_t end = address_of(dst) + nbytes;
    for (auto at = round_up(address_of(dst), huge_page_bytes); at < end; at += huge_page_bytes) {
      pages.push_back(at_offset(at));
    }
  };
  for (const staged_chunk& chunk : chunks) {
    if (const auto* one = std::get_if<layout>(&chunk.host_side)) {
      if (one->contiguous()) add(one->dst, one->run_bytes);
    } else if (const auto* many = std::get_if<std::vector<piece>>(&chunk.host_side)) {
      for (const piece& each : *many) add(each.dst, each.nbytes);
    }
  }
  // The byte keeps its value, since the stream's earlier work may still read it.
  const task_group writes{pages.size(), [&](std::size_t i) {
                            std::atomic_ref{*reinterpret_cast<unsigned char*>(pages[i])} += 0;
                          }};
}

}  // namespace

void run_upload(stream_call& call, std::span<const staged_chunk> chunks, std::size_t nbytes,
                const queue_chunk& queue) {
  helpers crew{nbytes};
  interrupt_poll interrupt;
  stages filling;
  backlog link{nbytes};
  for (auto next = chunks.begin(); next != chunks.end() || !filling.empty(); interrupt()) {
    for (; next != chunks.end() && filling.size() < most_unfinished &&
           count_with_tasks_left(filling) < posting_window && link.has_room(call, filling.size());
         ++next) {
      staging_block room =
          (filling.empty() ? acquire_staging : try_acquire_staging)(call, next->nbytes);
      if (!room) break;
      stage& added = filling.emplace_back(*next, std::move(room));
      added.host_side =
          start_host_copy(next->host_side, side::src, added.room.memory.data(), link.next_stores());
      crew.rouse();
    }
    if (filling.empty()) continue;
    auto full =
        std::ranges::find_if(filling, [](const stage& each) { return each.host_side.finished(); });
    if (full == filling.end()) {
      if (help_oldest(filling)) continue;
      full = filling.begin();
    }
    full->host_side.join();
    full->used_by = &call;
    queue(full->chunk, full->room);
    const std::size_t queued_bytes = full->chunk.nbytes;
    filling.erase(full);
    if (next != chunks.end()) link.add(call, queued_bytes);
  }
}

void run_download(stream_call& call, std::span<const staged_chunk> chunks, std::size_t nbytes,
                  const queue_chunk& queue) {
  // Chunks in flight, so that a block has left the workers' caches before the link writes it again.
  const std::size_t download_window = for_download(nbytes).evict_source ? 8 : 16;
  std::optional<helpers> crew;
  interrupt_poll interrupt;
  stages flying;
  stages emptying;
  auto unfaulted = chunks.begin();
  for (auto next = chunks.begin(); next != chunks.end() || !flying.empty(); interrupt()) {
    emptying.remove_if([](const stage& each) { return each.host_side.finished(); });
    if (emptying.size() >= most_unfinished) emptying.pop_front();
    for (; next != chunks.end() && flying.size() < download_window; ++next) {
      staging_block room = try_acquire_staging(call, next->nbytes);
      if (!room && !flying.empty()) break;
      if (!room) {
        emptying.clear();
        room = acquire_staging(call, next->nbytes);
      }
      stage& added = flying.emplace_back(*next, std::move(room));
      added.used_by = &call;
      queue(added.chunk, added.room);
      added.landed = transfer_access::at(call.record());
      if (!crew) crew.emplace(nbytes);  // They wake while the first chunk flies.
    }
    if (unfaulted == next - std::ssize(flying)) {
      const auto count = std::min<std::ptrdiff_t>(chunks.end() - unfaulted, chunks_a_fault_in);
      fault_in({std::exchange(unfaulted, unfaulted + count), static_cast<std::size_t>(count)});
    }
    const bool behind = count_with_tasks_left(emptying) >= posting_window;
    if ((behind || (!emptying.empty() && !flying.front().landed.done())) && help_oldest(emptying))
      continue;
    flying.front().landed.wait();
    emptying.splice(emptying.end(), flying, flying.begin());
    stage& arrived = emptying.back();
    arrived.used_by = nullptr;
    arrived.host_side = start_host_copy(arrived.chunk.host_side, side::dst,
                                        arrived.room.memory.data(), for_download(nbytes));
    if (crew) crew->rouse();
  }
  while (help_oldest(emptying)) continue;
}

}  // namespace streamcopy::detail
