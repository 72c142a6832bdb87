#include "pieces/batch.hpp"

#include "pieces/packing.hpp"
#include "routing/submit.hpp"
#include "staging/host_copy.hpp"
#include "support/message.hpp"
#include "support/trace.hpp"

#include <algorithm>

namespace streamcopy {
namespace detail {

batch_call::batch_call(const stream_scope& stream, batch_options& options,
                       std::size_t expected_pieces)
    : stream_{stream}, options_{options}, device_{stream.device()}, direct_{device_} {
  direct_.reserve(expected_pieces);
}

void batch_call::sort_in(located_piece next, operand_name dst, operand_name src) {
  const path chosen =
      choose_path(next.dst->kind, next.src->kind, options_.read, stream_.capturing());
  if (stream_.capturing()) refuse_partly_pinned(chosen, true, *next.dst, *next.src, dst, src);
  if (options_.kernel == kernel_use::always) {
    const bool writes = chosen == path::download || next.dst->reachable_from(device_);
    if (!writes || !(chosen == path::upload || next.src->reachable_from(device_))) {
      refuse("the kernel was insisted on, but it cannot reach ", writes ? src : dst,
             ", which is pageable or on another device; pin it, or leave the choice open");
    }
  }
  switch (chosen) {
    case path::direct: direct_.add(next); break;
    case path::upload: uploads_.push_back(next); break;
    case path::download: downloads_.push_back(next); break;
    case path::host: on_host_.push_back(next.what); break;
  }
}

transfer batch_call::run(const char* trace_name) {
  if (options_.kernel == kernel_use::always && total_bytes_ > 0) require_kernel(stream_);
  const packed_pieces uploads{uploads_, path::upload, options_};
  const packed_pieces downloads{downloads_, path::download, options_};
  if (plan* answer = options_.explain_only) {
    const auto& staged = uploads.chunks() > 0 ? uploads : downloads;
    if (!direct_.pieces().empty()) {
      *answer = plan_direct(direct_, options_.kernel, stream_);
    } else if (staged.chunks() > 0) {
      *answer = plan_direct(staged.device_side(0, nullptr, own_pinned_memory, device_),
                            options_.kernel, stream_);
    } else {
      *answer = plan_contiguous(0, stream_.facts());
      if (!on_host_.empty()) answer->reason = "the host copies it, once the stream has drained";
    }
    answer->staged = staged.chunks() > 0;
    return {};
  }

  const trace_range range{trace_name, total_bytes_};
  guard call{stream_, std::move(options_.held), options_.after};
  queue_direct(call, direct_, options_.kernel);
  if (options_.read == read_mode::stream && uploads.chunks() > 0) call.drain();
  if (uploads.chunks() > 0) run_upload(call, uploads);
  if (downloads.chunks() > 0) run_download(call, downloads);
  if (!on_host_.empty()) {
    call.drain();
    start_host_copy(std::move(on_host_), for_host_copy(total_bytes_)).join();
    return call.finish();
  }
  return downloads.chunks() > 0 ? call.finish() : call.commit();
}

namespace {

constexpr std::size_t most_runs = 16 * mib;

void refuse_dependence(std::vector<tagged_range> written, std::span<const tagged_range> read) {
  const destination_set destinations{std::move(written)};
  if (const auto pair = destinations.collision()) {
    refuse("dsts[", pair->first, "] and dsts[", pair->second, "] overlap; pieces are copied in no ",
           "fixed order, so use separate calls");
  }
  for (const auto& [range, tag] : read) {
    if (const auto writer = destinations.meeting(range)) {
      refuse("srcs[", tag, "] overlaps dsts[", *writer, "]; pieces are copied in no fixed order, ",
             "so use separate calls");
    }
  }
}

}  // namespace
}  // namespace detail

using namespace detail;

transfer copy_batch(std::span<const view> dsts, std::span<const view> srcs, stream_ref stream,
                    batch_options options) {
  if (dsts.size() != srcs.size()) {
    refuse("dsts has ", dsts.size(), " pieces but srcs has ", srcs.size(), "; pass one for each");
  }
  const stream_scope scope{
      stream, dsts.empty() ? std::nullopt : implied_device(stream, dsts[0].data, srcs[0].data)};
  memory_cache dst_memory;
  memory_cache src_memory;
  batch_call batch{scope, options, dsts.size()};
  std::vector<tagged_range> written;
  std::vector<tagged_range> read;
  for (std::size_t i = 0; i < dsts.size(); ++i) {
    const operand_name dst_name{"dsts", i};
    const operand_name src_name{"srcs", i};
    const std::size_t nbytes = srcs[i].nbytes();
    if (dsts[i].nbytes() != nbytes) {
      refuse(src_name, " has ", nbytes, " bytes but ", dst_name, " has ", dsts[i].nbytes(),
             "; slice one to match");
    }
    if (nbytes == 0) continue;
    layout pair = pair_up(dsts[i], srcs[i]);
    refuse_repeated_destination(pair, dst_name);
    pair.arrange(side::dst);
    if (!pair.contiguous() && read.size() + (nbytes / pair.run_bytes) > most_runs) {
      refuse(src_name, " and ", dst_name, " are views of ", nbytes / pair.run_bytes,
             " separate runs, too many for a batch; copy them on their own");
    }
    const auto locate = [&](memory_cache& memory, side which, const view& operand,
                            operand_name name) {
      const auto range = pair.bounds(which);
      return &memory.inspect(operand.data != nullptr ? range.begin : 0, range.nbytes, name,
                             operand.on_device);
    };
    const auto* to = locate(dst_memory, side::dst, dsts[i], dst_name);
    const auto* from = locate(src_memory, side::src, srcs[i], src_name);
    for_each_point(pair, pair.axes, [&](std::byte* dst, const std::byte* src) {
      batch.add({{dst, src, pair.run_bytes}, to, from}, dst_name, src_name);
      written.push_back({{address_of(dst), pair.run_bytes}, i});
      read.push_back({{address_of(src), pair.run_bytes}, i});
    });
  }
  refuse_dependence(std::move(written), read);
  return batch.run("streamcopy.copy_batch");
}

transfer copy_pointers(std::span<const piece> pieces, stream_ref stream, batch_options options) {
  const stream_scope scope{
      stream, pieces.empty() ? std::nullopt : implied_device(stream, pieces[0].dst, pieces[0].src)};
  memory_cache dst_memory;
  memory_cache src_memory;
  batch_call batch{scope, options, pieces.size()};
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const piece& each = pieces[i];
    if (each.nbytes == 0) continue;
    const operand_name dst{"dst_ptrs", i};
    const operand_name src{"src_ptrs", i};
    batch.add({each, &dst_memory.inspect(address_of(each.dst), each.nbytes, dst),
               &src_memory.inspect(address_of(each.src), each.nbytes, src)},
              dst, src);
  }
  return batch.run("streamcopy.copy_pointers");
}

}  // namespace streamcopy
