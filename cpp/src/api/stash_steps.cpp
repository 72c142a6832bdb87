#include "api/stash_steps.hpp"

#include "api/batch.hpp"
#include "driver/pointers.hpp"
#include "layout/overlap.hpp"
#include "layout/ranges.hpp"

namespace streamcopy::detail {
namespace {

constexpr const char* stash_name = "streamcopy.stash";

/// A device array is read in stream order even if it lies in pinned memory.
read_mode when_to_read(const view& src, side operands) noexcept {
  return operands == side::src && !src.on_device ? read_mode::now : read_mode::automatic;
}

template <class Planner>
void run_within(const stream_call& around, read_mode read, Planner planner) {
  stream_call call{around.ref(), around.device()};
  call_terms terms;
  plan_and_run(call, gather_facts(call, read, kernel_use::automatic), terms, stash_name,
               [&](plan& out, const call_facts& facts) { planner(out, call, facts); });
}

}  // namespace

stash_operands::stash_operands(std::span<const view> given, side which, stream_call& call)
    : views(given.size()), kernels_reach(given.size()) {
  const bool writes = which == side::dst;
  const layout no_source{.run_bytes = 1};
  memory_cache memory{writes};
  pair_set written;
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].nbytes() == 0) continue;
    const operand_name name{writes ? "dsts" : "srcs", i};
    view& each = views[i] = merged(given[i]);
    layout bytes = pair_up(each, each);
    const byte_range range = bytes.bounds(side::dst);
    const memory_facts& facts =
        memory.inspect(call.registered, each.data != nullptr ? range.begin : 0, range.nbytes, name,
                       each.on_device);
    if (writes) {
      refuse_read_only(each, name);
      refuse_repeated_destination(bytes, name);
      bytes.arrange(side::dst);
      written.add(bytes, no_source, i);
    } else {
      report_read(each.was_read, own_pinned_memory, facts, when_to_read(each, which), false);
    }
    uses.add(std::exchange(each.within, {}).state, writes ? access::write : access::read);
    each.was_read = nullptr;
    each.cast_as = cast_type::none;
    kernels_reach[i] = facts.kind == memory_kind::device && facts.reachable_from(call.device()) &&
                       each.dimensions.empty() && address_of(each.data) % 16 == 0;
  }
  written.refuse_dependence();
}

void range_copies::add(const view& whole, std::size_t begin, std::size_t nbytes,
                       std::byte* contiguous) {
  for (view& part : views_of_range(whole, begin, nbytes)) {
    view dst{contiguous, part.nbytes()};
    contiguous += dst.run_bytes;
    if (role_ == side::dst) std::swap(dst, part);
    if (dst.dimensions.empty() && part.dimensions.empty()) {
      auto& [dsts, srcs] = batches_[when_to_read(part, role_)];
      dsts.push_back(std::move(dst));
      srcs.push_back(std::move(part));
    } else {
      strided_.emplace_back(std::move(dst), std::move(part));
    }
  }
}

void range_copies::queue() {
  // The parts of a transposed view interleave, which a batch would check run by run.
  for (const auto& pair : std::exchange(strided_, {})) {
    run_within(around_, when_to_read(pair.second, role_),
               [&](plan& out, stream_call& call, const call_facts& facts) {
                 plan_copy(out, pair.first, pair.second, call, facts);
               });
  }
  for (const auto& batch : std::exchange(batches_, {})) {
    run_within(around_, batch.first, [&](plan& out, stream_call& call, const call_facts& facts) {
      plan_batch(out, batch.second.first, batch.second.second, call, facts);
    });
  }
}

kernels::codec_arguments codec_launcher::locate(const codec_chunk& chunk, range_copies& detours) {
  kernels::codec_arguments made{};
  std::size_t block = 0;
  std::size_t scratch_used = 0;
  for (const source_range& each : chunk.ranges) {
    const view& operand = operands_.views[each.source];
    std::uintptr_t address = 0;
    if (operands_.kernels_reach[each.source]) {
      address = address_of(operand.data) + each.begin;
    } else if (operand.nbytes() > 0) {
      if (scratch_ == nullptr) {
        const auto memory = allocate_on(around_, codec_chunk_bytes);
        around_.hold_scratch(memory);
        scratch_ = memory->memory.data();
      }
      std::byte* image = scratch_ + std::exchange(scratch_used, scratch_used + each.nbytes);
      detours.add(operand, each.begin, each.nbytes, image);
      address = address_of(image);
    }
    made.segments[made.segment_count++] = {
        address, static_cast<unsigned>(each.tiles()),
        static_cast<unsigned short>(std::exchange(block, block + each.blocks())),
        static_cast<unsigned char>(each.value_bytes)};
  }
  return made;
}

transfer codec_launcher::launch(const plan& steps) const {
  stream_call call{around_.ref(), around_.device()};
  call_terms terms;
  return run(steps, call, terms, {}, stash_name);
}

void codec_launcher::measure(const codec_chunk& chunk, unsigned* block_bytes) {
  range_copies detours{around_, side::src};
  kernels::measure_arguments arguments{locate(chunk, detours)};
  detours.queue();
  arguments.table = address_of(block_bytes);
  plan steps;
  steps.launch(arguments, chunk.blocks);
  launch(steps);
}

void codec_launcher::encode(const codec_chunk& chunk, std::byte* dst) {
  range_copies detours{around_, side::src};
  kernels::encode_arguments arguments{locate(chunk, detours)};
  detours.queue();
  arguments.chunk = address_of(dst);
  plan steps;
  steps.steps.push_back(load_step{slot::pieces, std::as_bytes(std::span{chunk.block_offsets})});
  steps.launch(arguments, chunk.blocks)(arguments.table, slot::pieces);
  launch(steps);
}

void codec_launcher::add_decode(const codec_chunk& chunk, const std::byte* src) {
  if (!after_decodes_.empty()) queue_decodes();  // This one may need the scratch memory too.
  kernels::decode_arguments arguments{locate(chunk, after_decodes_)};
  arguments.chunk = address_of(src);
  decodes_.launch(arguments, chunk.blocks);
}

transfer codec_launcher::queue_decodes(buffer_id read) {
  if (decodes_.steps.empty()) return {};
  decodes_.uses.add(read.state, access::read);
  transfer decoded = launch(std::exchange(decodes_, {}));
  after_decodes_.queue();
  return decoded;
}

}  // namespace streamcopy::detail
