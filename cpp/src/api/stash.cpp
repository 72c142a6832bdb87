#include <streamcopy/stash.hpp>

#include "api/batch.hpp"
#include "api/stash_chunks.hpp"
#include "driver/pointers.hpp"
#include "support/limits.hpp"
#include "support/waiting.hpp"
#include "sync/background.hpp"

#include <streamcopy/device.hpp>

#include <numeric>

namespace streamcopy {
namespace detail {

struct stash_state {
  stash_layout layout;
  transfer taken;
  std::mutex mutex;                      // For the rest.
  std::shared_ptr<stash_memory> memory;  // Null once it is closed.
  std::shared_ptr<chunk_ring> last_ring;
  std::atomic<bool> was_captured{};
};

namespace {

/// It could take hours to find that out by pinning. The codec saves at most a third.
void refuse_more_than_fits(std::span<const view> srcs, const stash_options& options, int device) {
  double nbytes = 0;
  for (const view& each : srcs) nbytes += static_cast<double>(each.nbytes());
  const double least_bytes = options.compress ? nbytes / 1.5 : nbytes;
  if (least_bytes < stash_memory::part_bytes) return;
  const bool on_host = options.on == stash_place::host;
  const std::size_t room =
      on_host ? available_host_bytes() + pinned_bytes() : describe_device(device).total_bytes;
  if (least_bytes <= static_cast<double>(room)) return;
  throw out_of_memory{message("cannot stash ", static_cast<std::uint64_t>(nbytes / (1 << 20)),
                              " MiB, since the ", on_host ? "host" : "device", " has room for ",
                              room >> 20, " MiB; stash less, or a broadcast array's base")};
}

std::optional<int> device_implied_by(std::span<const view> operands, stream_ref stream) {
  for (const view& each : operands) {
    if (each.nbytes() == 0) continue;
    if (const auto device = implied_device(stream, each.data, each.data)) return device;
  }
  return {};
}

/// Adds the copies between some bytes of a view and their place in the stash. Before it pins more
/// memory, it queues what it has.
void add_copies(range_copies& copies, const view& operand, stash_layout::raw_range left,
                stash_memory& memory) {
  while (left.nbytes > 0) {
    while (left.offset >= memory.ready_bytes()) {
      copies.queue();
      memory.pin_next_part();
    }
    const auto part = memory.from(left.offset);
    const std::size_t nbytes = std::min(left.nbytes, part.size());
    copies.add(operand, left.begin, nbytes, part.data());
    left = {{left.source, left.begin + nbytes, left.nbytes - nbytes}, left.offset + nbytes};
  }
}

/// It waits for the stream, unless there are no ranges.
stash_layout measure_and_lay_out(std::span<const view> srcs, std::span<const source_range> ranges,
                                 stream_call& call, codec_launcher& codec) {
  std::size_t blocks = 0;
  for (const source_range& each : ranges) blocks += each.blocks();
  if (blocks == 0) return lay_out_stash(srcs, {}, {});
  const auto table = share(allocate_pinned_block(blocks * sizeof(unsigned)));
  call.hold(table);
  const std::span block_bytes{reinterpret_cast<unsigned*>(table.get()), blocks};
  for (unsigned* next = block_bytes.data(); const codec_chunk& each : cut_into_chunks(ranges)) {
    codec.measure(each, std::exchange(next, next + each.blocks));
  }
  call.drain();
  return lay_out_stash(srcs, ranges, block_bytes);
}

void encode_and_download(const stash_layout& layout, stash_memory& memory, stream_call& call,
                         codec_launcher& codec) {
  if (layout.chunks.empty()) return;
  std::size_t most_bytes = 0;
  for (const codec_chunk& each : layout.chunks) most_bytes = std::max(most_bytes, each.nbytes());
  const auto scratch = allocate_on(call, most_bytes);
  call.hold_scratch(scratch);
  const view encoded{scratch->memory.data(), most_bytes};
  range_copies copies{call, side::src};
  for (const codec_chunk& each : layout.chunks) {
    codec.encode(each, scratch->memory.data());
    add_copies(copies, encoded, {{0, 0, each.nbytes()}, each.offset}, memory);
    copies.queue();
  }
}

void fill(stash_state& state, const stash_operands& srcs, stash_place place, stream_call& call,
          codec_launcher& codec) {
  const stash_layout& layout = state.layout;
  stash_memory& memory = *state.memory;
  memory.resize(layout.nbytes);
  if (place == stash_place::device) memory.allocate_on_device(call);
  range_copies copies{call, side::src};
  for (const auto& each : layout.raw) add_copies(copies, srcs.views[each.source], each, memory);
  copies.queue();
  if (place == stash_place::host) {
    encode_and_download(layout, memory, call, codec);
    return;
  }
  for (const codec_chunk& each : layout.chunks) codec.encode(each, memory.from(each.offset).data());
}

void decode_chunks(stash_state& state, const std::shared_ptr<stash_memory>& memory,
                   const stash_operands& dsts, stream_call& call) {
  std::unique_ptr<chunk_ring, chunk_ring::give_back> ring;
  codec_launcher codec{call, dsts};
  interrupt_poll interrupt;
  const auto is_wanted = [&](const source_range& each) {
    return dsts.views[each.source].nbytes() > 0;
  };
  for (const codec_chunk& chunk : state.layout.chunks) {
    interrupt();
    if (std::ranges::none_of(chunk.ranges, is_wanted)) continue;
    if (memory->on_device() != nullptr) {
      codec.add_decode(chunk, memory->from(chunk.offset).data());
    } else if (call.capturing()) {
      capture_upload_and_decode(chunk, *memory, call, codec);
    } else {
      if (!ring) ring = chunk_ring::take(call);
      ring->upload_and_decode(chunk, memory, state.taken, codec);
    }
  }
  codec.queue_decodes();
  if (!ring) return;
  auto kept = ring.get_deleter().ring;
  const std::scoped_lock lock{state.mutex};
  if (state.memory) state.last_ring.swap(kept);
}

std::shared_ptr<stash_memory> memory_of(const std::shared_ptr<stash_state>& state) noexcept {
  if (!state) return {};
  const std::scoped_lock lock{state->mutex};
  return state->memory;
}

}  // namespace
}  // namespace detail

using namespace detail;

stash::stash(std::span<const view> srcs, stream_ref stream, stash_options options)
    : state_{std::make_shared<stash_state>()} {
  stream_call call{stream, device_implied_by(srcs, stream)};
  call.refuse_capture("a stash");
  if (options.on == stash_place::device && !options.compress) {
    refuse("a stash on the device saves memory only by compressing; turn compress on, or copy the ",
           "arrays");
  }
  refuse_more_than_fits(srcs, options, call.device());
  const stash_operands operands{srcs, side::src, call};
  auto ranges = options.compress ? compressible_ranges(srcs) : std::vector<source_range>{};
  if (!ranges.empty() && !load_kernels(call, kernel_set::codec).loaded) ranges.clear();
  call.hold(state_->memory = std::make_shared<stash_memory>());
  call_terms terms = terms_from(options);
  state_->taken = call.guard(terms, operands.uses, [&] {
    codec_launcher codec{call, operands};
    state_->layout = measure_and_lay_out(srcs, ranges, call, codec);
    fill(*state_, operands, options.on, call, codec);
    return false;
  });
}

transfer stash::taken() const { return state_ ? state_->taken : transfer{}; }

transfer stash::restore(std::span<const destination> dsts, stream_ref stream,
                        copy_options options) const {
  const std::vector<view> targets{dsts.begin(), dsts.end()};
  stream_call call{stream, device_implied_by(targets, stream)};
  const auto memory = memory_of(state_);
  if (!memory) refuse("this stash is closed, and its values are gone; restore it before that");
  if (const allocation* its = memory->on_device(); its != nullptr && its->device != call.device()) {
    refuse("this stash is on device ", its->device, " but the stream is on device ", call.device(),
           "; restore it on a stream of its own device");
  }
  if (call.capturing()) {
    state_->taken.wait();  // A graph cannot wait for it.
    state_->was_captured = true;
  }
  const stash_layout& layout = state_->layout;
  if (dsts.size() != layout.source_bytes.size()) {
    refuse("dsts has ", dsts.size(), " views but the stash has ", layout.source_bytes.size(),
           "; pass one for each, or an empty one to leave it out");
  }
  for (std::size_t i = 0; i < dsts.size(); ++i) {
    if (dsts[i].nbytes() == 0 || dsts[i].nbytes() == layout.source_bytes[i]) continue;
    refuse(operand_name{"dsts", i}, " has ", dsts[i].nbytes(), " bytes but its source had ",
           layout.source_bytes[i], "; pass a view of that size");
  }
  const stash_operands operands{targets, side::dst, call};
  if (!layout.chunks.empty()) require_kernels(load_kernels(call, kernel_set::codec));
  call.hold(memory);
  call_terms terms = terms_from(options);
  return call.guard(terms, operands.uses, [&] {
    call.wait_for(dependency{state_->taken});
    decode_chunks(*state_, memory, operands, call);
    range_copies copies{call, side::dst};
    for (const auto& each : layout.raw) {
      const view& dst = operands.views[each.source];
      if (dst.nbytes() > 0) add_copies(copies, dst, each, *memory);
    }
    copies.queue();
    return false;
  });
}

std::size_t stash::nbytes() const noexcept {
  if (!state_) return 0;
  const auto& sizes = state_->layout.source_bytes;
  return std::accumulate(sizes.begin(), sizes.end(), std::size_t{});
}

std::size_t stash::host_nbytes() const noexcept {
  const auto memory = memory_of(state_);
  return memory && memory->on_device() == nullptr ? state_->layout.nbytes : 0;
}

std::size_t stash::device_nbytes() const noexcept {
  const auto memory = memory_of(state_);
  return memory && memory->on_device() != nullptr ? state_->layout.nbytes : 0;
}

void stash::close() const {
  if (!state_) return;
  static_cast<void>(driver());
  std::unique_lock lock{state_->mutex};
  auto memory = std::move(state_->memory);
  const auto ring = std::move(state_->last_ring);
  lock.unlock();
  if (!memory || state_->was_captured) return;
  for (backoff waiting; memory.use_count() > 1 && !wait_is_pending(); waiting.pause()) {
    const relaxed_mode relaxed;
    collect_all();
  }
  const auto addresses = memory->pinned_addresses();
  memory.reset();
  for (const std::byte* each : addresses) release_pinned_slab(each);
}

}  // namespace streamcopy
