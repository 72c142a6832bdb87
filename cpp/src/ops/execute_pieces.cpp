#include "driver/copies.hpp"
#include "kernels/launch.hpp"
#include "memory/host_memory.hpp"
#include "ops/execute.hpp"
#include "staging/host_copy.hpp"
#include "staging/pipeline.hpp"
#include "support/waiting.hpp"

namespace streamcopy::detail {
namespace {

/// By the batch call where the rule allows it, or else by a loop.
void queue_copies(const execution& with, std::span<const located_piece> pieces) {
  const stream_handle stream = with.stream().handle();
  interrupt_poll interrupt;
  std::vector<piece> bare;
  for (std::size_t first = 0; first < pieces.size(); first += most_pieces_a_call) {
    if (first > 0) interrupt();
    const auto some = pieces.subspan(first, std::min(most_pieces_a_call, pieces.size() - first));
    if (with.facts.route_for(1) == route::plain) {
      for (const auto& each : some) submit(each.what, route::plain, stream);
    } else {
      bare.resize(some.size());
      std::ranges::transform(some, bare.begin(), &located_piece::what);
      submit_batch(bare, with.facts.rules.overlap_threshold, stream);
    }
  }
}

/// How far the pieces' host side has been moved, to lie in scratch memory. Zero for not at all.
struct detour {
  std::uintptr_t dst_shift{};
  std::uintptr_t src_shift{};

  [[nodiscard]] traffic traffic_of(const batch_shape& shape) const noexcept {
    return traffic_between(shape.to_host && dst_shift == 0, shape.from_host && src_shift == 0);
  }

  [[nodiscard]] located_piece for_driver(located_piece moved) const noexcept {
    moved.what.dst = reinterpret_cast<void*>(address_of(moved.what.dst) + dst_shift);
    moved.what.src = reinterpret_cast<void*>(address_of(moved.what.src) + src_shift);
    return moved;
  }

  [[nodiscard]] kernels::job for_kernel(const located_piece& whole) const noexcept {
    return {address_of(whole.what.dst) + (dst_shift != 0 ? dst_shift : whole.dst->device_offset),
            address_of(whole.what.src) + (src_shift != 0 ? src_shift : whole.src->device_offset),
            whole.what.nbytes};
  }
};

void launch_few(const direct_batch& batch, detour via, const stream_scope& stream) {
  kernels::few_pieces_arguments arguments{};
  std::size_t segments = 0;
  for (const auto& each : batch.pieces()) {
    arguments.pieces[arguments.count++] = via.for_kernel(each);
    segments += divide_up(each.what.nbytes, kernels::few_pieces_arguments::segment_bytes);
  }
  const traffic kind = via.traffic_of(batch.shape());
  launch(arguments, blocks_for(segments * kernels::warp_size, kind, stream), stream);
}

void launch_tables(const execution& with, const direct_batch& batch, detour via) {
  const batch_shape shape = batch.shape();
  const std::size_t segment = segment_bytes(shape.total_bytes);
  const bool cuts = batch.longest_bytes() > segment;
  std::size_t jobs_left = cuts ? 0 : shape.count;
  long_loop loop;
  for (std::size_t i = 0; cuts && i < shape.count; ++i, loop.step()) {
    jobs_left += divide_up(batch.pieces()[i].what.nbytes, segment);
  }
  const std::size_t most_jobs =
      std::min(mib / sizeof(kernels::job), divide_up(most_bytes_a_launch(via.traffic_of(shape)),
                                                     divide_up(shape.total_bytes, jobs_left)));
  interrupt_poll interrupt;
  auto next = batch.pieces().begin();
  for (std::size_t offset = 0; jobs_left > 0; interrupt()) {
    const std::size_t count = std::min(jobs_left, most_jobs);
    const std::size_t table_bytes = count * sizeof(kernels::job);
    staging_block table = acquire_staging(with.call, table_bytes, with.staging());
    if (!table.pinned) table = {try_allocate_pinned(table_bytes)};
    if (!table) {  // Nothing can be pinned. A piece that was begun is copied again, whole.
      std::vector<located_piece> rest{next, batch.pieces().end()};
      for (located_piece& each : rest) each = via.for_driver(each);
      queue_copies(with, rest);
      return;
    }
    const std::span jobs{reinterpret_cast<kernels::job*>(table.data.get()), count};
    if (cuts) {
      for (kernels::job& each : jobs) {
        const auto [dst, src, nbytes] = via.for_kernel(*next);
        each = {dst + offset, src + offset, std::min<std::size_t>(segment, nbytes - offset)};
        offset = offset + segment < nbytes ? offset + segment : 0;
        if (offset == 0) ++next;
      }
    } else {
      for (kernels::job& each : jobs) each = via.for_kernel(*next++);
    }
    with.call.attach(std::move(table.data));
    launch(kernels::pieces_arguments{address_of(jobs.data()), count},
           blocks_for(count * kernels::warp_size, via.traffic_of(shape), with.stream(),
                      bytes_a_warp(shape.total_bytes / shape.count, batch.skew())),
           with.stream());
    jobs_left -= count;
    if (jobs_left > 0) with.call.end_step();  // So that later tables can have this one's memory.
  }
}

void launch_pieces(const execution& with, const direct_batch& batch, detour via = {}) {
  if (batch.pieces().size() <= kernels::few_pieces_arguments::most) {
    launch_few(batch, via, with.stream());
  } else {
    launch_tables(with, batch, via);
  }
}

/// Rearranges on the device, and crosses the link with one plain copy of `window`.
void bounce_window(const execution& with, const direct_batch& batch, byte_range window) {
  const bool up = batch.shape().from_host;
  std::byte* const scratch = with.scratch.data() + (window.begin % 16);
  auto* const host = reinterpret_cast<std::byte*>(window.begin);
  const std::uintptr_t shift = address_of(scratch) - window.begin;
  if (!up) launch_pieces(with, batch, {.dst_shift = shift});
  submit({up ? scratch : host, up ? host : scratch, window.nbytes},
         with.facts.route_for(window.nbytes), with.stream().handle());
  if (up) launch_pieces(with, batch, {.src_shift = shift});
}

void bounce(const execution& with, const direct_batch& batch, byte_range range) {
  if (range.nbytes <= window_bytes) {
    bounce_window(with, batch, range);
    return;
  }
  const bool up = batch.shape().from_host;
  std::vector<direct_batch> by_window(divide_up(range.nbytes, window_bytes),
                                      direct_batch{with.facts.device});
  for (direct_batch& each : by_window) each.reserve(batch.pieces().size() / by_window.size());
  long_loop loop;
  for (const auto& [what, dst, src] : batch.pieces()) {
    loop.step();
    const std::size_t first = address_of(up ? what.src : what.dst) - range.begin;
    for (std::size_t done = 0; done < what.nbytes;) {
      const std::size_t nbytes =
          std::min(what.nbytes - done, window_bytes - ((first + done) % window_bytes));
      by_window[(first + done) / window_bytes].add(
          {{static_cast<std::byte*>(what.dst) + done,
            static_cast<const std::byte*>(what.src) + done, nbytes},
           dst,
           src});
      done += nbytes;
    }
  }
  for (std::size_t i = 0, at = 0; i < by_window.size(); ++i, at += window_bytes) {
    if (by_window[i].pieces().empty()) continue;
    bounce_window(with, by_window[i],
                  {range.begin + at, std::min(window_bytes, range.nbytes - at)});
  }
}

class staged_pieces final : public staged_work {
 public:
  staged_pieces(const execution& with, const packing& packed) : with_{with}, packed_{packed} {}

  [[nodiscard]] std::size_t nbytes() const override { return packed_.nbytes(); }
  [[nodiscard]] std::size_t chunks() const override { return packed_.chunks().size(); }
  [[nodiscard]] std::size_t block_bytes(std::size_t chunk) const override {
    return packed_.chunks()[chunk].nbytes;
  }

  [[nodiscard]] task_group start_host_side(std::size_t chunk, std::byte* block,
                                           cache_use how) const override {
    return start_host_copy(packed_.host_side(packed_.chunks()[chunk], block), how);
  }

  void queue_device_side(std::size_t chunk, const staging_block& block) const override {
    const auto& part = packed_.chunks()[chunk];
    execute(with_, packed_.device_side(part, block.data.get(), block.facts(), with_.facts.device),
            block.pinned ? part.route.api : api::memcpy_async);
  }

 private:
  const execution& with_;
  const packing& packed_;
};

}  // namespace

void execute(const execution& with, const direct_batch& batch, api chosen,
             std::optional<byte_range> bounced) {
  if (bounced) {
    bounce(with, batch, *bounced);
  } else if (chosen != api::kernel) {
    queue_copies(with, batch.pieces());
  } else {
    launch_pieces(with, batch);
  }
}

void execute(const execution& with, const packing& chunks, path direction) {
  if (chunks.chunks().empty()) return;
  const auto pipeline = direction == path::upload ? run_upload : run_download;
  pipeline(with.call, staged_pieces{with, chunks}, with.staging());
}

void execute_to_peers(const execution& with, std::span<const located_piece> pieces) {
  long_loop loop;
  for (const auto& [what, dst, src] : pieces) {
    loop.step();
    submit_to_peer(what, dst->device, src->device, with.stream().handle());
  }
}

void execute_on_host(const execution& with, std::span<const piece> pieces, std::size_t call_bytes) {
  if (pieces.empty()) return;
  with.call.drain();
  const helpers crew{call_bytes};
  interrupt_poll interrupt;
  for (auto next = pieces.begin(); next != pieces.end(); interrupt()) {
    std::vector<piece> some;
    for (std::size_t nbytes = 0; next != pieces.end() && nbytes < 16 * mib; ++next) {
      nbytes += std::max<std::size_t>(some.emplace_back(*next).nbytes, 256);
    }
    crew.rouse();
    start_host_copy(std::move(some), for_host_copy(call_bytes)).join();
  }
}

}  // namespace streamcopy::detail
