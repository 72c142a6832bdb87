#include "driver/copies.hpp"
#include "kernels/launch.hpp"
#include "memory/pinned.hpp"
#include "ops/execute.hpp"
#include "staging/host_copy.hpp"
#include "staging/pipeline.hpp"
#include "support/waiting.hpp"

#include <streamcopy/memory.hpp>

#include <cstring>

namespace streamcopy::detail {
namespace {

constexpr traffic traffic_of(bool crosses_link) noexcept {
  return crosses_link ? traffic::link : traffic::device;
}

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

kernels::job job_for(const located_piece& whole, std::size_t offset, std::size_t nbytes) noexcept {
  return {address_of(whole.what.dst) + offset + whole.dst->device_offset,
          address_of(whole.what.src) + offset + whole.src->device_offset, nbytes};
}

void launch_few(const direct_batch& batch, const stream_scope& stream) {
  kernels::few_pieces_arguments arguments{};
  std::size_t segments = 0;
  for (const auto& each : batch.pieces()) {
    arguments.pieces[arguments.count++] = job_for(each, 0, each.what.nbytes);
    segments += divide_up(each.what.nbytes, kernels::few_pieces_arguments::segment_bytes);
  }
  const traffic kind = traffic_of(batch.shape().crosses_link());
  launch(arguments, blocks_for(segments * kernels::warp_size, kind, stream), stream);
}

void launch_tables(const execution& with, const direct_batch& batch) {
  const batch_shape shape = batch.shape();
  const std::size_t segment = segment_bytes(shape.total_bytes);
  std::size_t jobs_left = 0;
  long_loop loop;
  for (const auto& each : batch.pieces()) {
    loop.step();
    jobs_left += each.what.nbytes <= segment ? 1 : divide_up(each.what.nbytes, segment);
  }
  interrupt_poll interrupt;
  auto next = batch.pieces().begin();
  for (std::size_t offset = 0; jobs_left > 0; interrupt()) {
    const std::size_t count = std::min(jobs_left, mib / sizeof(kernels::job));
    const std::size_t table_bytes = count * sizeof(kernels::job);
    staging_block table = acquire_staging(with.call, table_bytes, with.staging());
    if (!table.pinned) table = {try_allocate_pinned(table_bytes)};
    if (!table) {  // Nothing can be pinned. A piece that was begun is copied again, whole.
      queue_copies(with, {next, batch.pieces().end()});
      return;
    }
    auto* jobs = reinterpret_cast<kernels::job*>(table.data.get());
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t nbytes = std::min(segment, next->what.nbytes - offset);
      jobs[i] = job_for(*next, offset, nbytes);
      offset += nbytes;
      if (offset == next->what.nbytes) {
        offset = 0;
        ++next;
      }
    }
    with.call.attach(std::move(table.data));
    launch(kernels::pieces_arguments{address_of(jobs), count},
           blocks_for(count * kernels::warp_size, traffic_of(shape.crosses_link()), with.stream()),
           with.stream());
    jobs_left -= count;
    if (jobs_left > 0) with.call.end_step();  // So that later tables can have this one's memory.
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

kernels::row_side for_kernel(guard& call, const indexed_rows::operand& side) {
  const auto& [given, memory, device_index, numbers] = side;
  kernels::row_side result = kernel_side(given, memory);
  if (!numbers.empty()) {
    const auto table = allocate_pinned(numbers.size_bytes());
    std::memcpy(table.get(), numbers.data(), numbers.size_bytes());
    call.attach(table);
    result.index = address_of(table.get());
    result.index_stride_bytes = result.index_bytes = sizeof(std::uint64_t);
  }
  return result;
}

class bad_index final : public late_error {
 public:
  explicit bad_index(std::shared_ptr<const std::uint64_t> position)
      : position_{std::move(position)} {}

  [[nodiscard]] std::exception_ptr find() const override {
    if (*position_ == 0) return nullptr;
    return std::make_exception_ptr(
        std::out_of_range{message("the device index at position ", *position_ - 1,
                                  " is out of range; rows with such an index were skipped")});
  }

 private:
  std::shared_ptr<const std::uint64_t> position_;
};

}  // namespace

void execute(const execution& with, const direct_batch& batch, api chosen) {
  if (chosen != api::kernel) {
    queue_copies(with, batch.pieces());
  } else if (batch.pieces().size() <= kernels::few_pieces_arguments::most) {
    launch_few(batch, with.stream());
  } else {
    launch_tables(with, batch);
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
  interrupt_poll interrupt;
  for (auto next = pieces.begin(); next != pieces.end(); interrupt()) {
    std::vector<piece> some;
    for (std::size_t nbytes = 0; next != pieces.end() && nbytes < 16 * mib; ++next) {
      nbytes += std::max<std::size_t>(some.emplace_back(*next).nbytes, 256);
    }
    start_host_copy(std::move(some), for_host_copy(call_bytes)).join();
  }
}

std::shared_ptr<const late_error> execute(const execution& with, const indexed_rows& job) {
  const auto flag = new_index_flag();
  with.call.attach(flag);
  const kernels::row_side dst = for_kernel(with.call, job.dst);
  const kernels::row_side src = for_kernel(with.call, job.src);
  const traffic kind = traffic_of(on_host(job.dst.memory.kind) || on_host(job.src.memory.kind));
  for (const auto& [offset, nbytes] : job.parts) {
    const std::size_t segment = segment_bytes(job.count * nbytes);
    kernels::rows_arguments arguments{dst, src, job.count, nbytes, segment, address_of(flag.get())};
    arguments.dst.data += offset;
    arguments.src.data += offset;
    const std::size_t threads = job.count * divide_up(nbytes, segment) * kernels::warp_size;
    launch(arguments, blocks_for(threads, kind, with.stream()), with.stream());
  }
  return report_bad_index(flag);
}

kernels::row_side kernel_side(const rows& given, const memory_facts& memory) noexcept {
  const row_index index = given.index.value_or(row_index{});
  return {address_of(given.data) + memory.device_offset,
          given.count,
          given.pitch_bytes,
          address_of(index.data),
          index.stride_bytes,
          index.item_bytes,
          index.is_signed ? 1U : 0U};
}

std::shared_ptr<std::uint64_t> new_index_flag() {
  auto flag = std::reinterpret_pointer_cast<std::uint64_t>(allocate_pinned(sizeof(std::uint64_t)));
  *flag = 0;
  return flag;
}

std::shared_ptr<const late_error> report_bad_index(std::shared_ptr<const std::uint64_t> position) {
  return std::make_shared<bad_index>(std::move(position));
}

}  // namespace streamcopy::detail
