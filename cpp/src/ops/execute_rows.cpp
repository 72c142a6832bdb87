#include "driver/copies.hpp"
#include "kernels/launch.hpp"
#include "ops/execute.hpp"
#include "staging/pipeline.hpp"

#include <streamcopy/memory.hpp>

#include <cstring>

namespace streamcopy::detail {
namespace {

void use_table(kernels::row_side& side, void* table, std::span<const std::uint64_t> numbers) {
  side.index = address_of(std::memcpy(table, numbers.data(), numbers.size_bytes()));
  side.index_stride_bytes = side.index_bytes = sizeof(std::uint64_t);
}

kernels::row_side for_kernel(guard& call, const indexed_rows::operand& side) {
  kernels::row_side result = kernel_side(side.given, side.memory);
  if (!side.numbers.empty()) {
    const auto table = allocate_pinned(side.numbers.size_bytes());
    use_table(result, table.get(), side.numbers);
    call.attach(table);
  }
  return result;
}

/// Rows between pageable memory and the device. A block holds some of them in the order of the
/// call, and after those the device side's part of the index.
class staged_rows final : public staged_work {
 public:
  staged_rows(const execution& with, const indexed_rows& job)
      : with_{with},
        up_{on_host(job.src.memory.kind)},
        host_{up_ ? job.src : job.dst},
        device_{up_ ? job.dst : job.src},
        count_{job.count},
        row_bytes_{job.parts.front().nbytes},
        rows_a_chunk_{(with.facts.chunk_bytes_for(count_ * row_bytes_) - 16) /
                      (row_bytes_ + entry_bytes())} {}

  [[nodiscard]] std::size_t nbytes() const override { return count_ * row_bytes_; }
  [[nodiscard]] std::size_t chunks() const override { return divide_up(count_, rows_a_chunk_); }
  [[nodiscard]] std::size_t block_bytes(std::size_t chunk) const override {
    return table_offset(chunk) + (rows_in(chunk) * entry_bytes());
  }

  [[nodiscard]] task_group start_host_side(std::size_t chunk, std::byte* block,
                                           cache_use how) const override {
    const std::size_t count = rows_in(chunk);
    const std::size_t share = divide_up(task_bytes(count * row_bytes_), row_bytes_);
    return {divide_up(count, share), [=, this](std::size_t task) {
              const std::size_t first = task * share;
              move_rows((chunk * rows_a_chunk_) + first, std::min(share, count - first),
                        block + (first * row_bytes_), how);
            }};
  }

  void queue_device_side(std::size_t chunk, const staging_block& block) const override {
    const std::size_t first = chunk * rows_a_chunk_;
    const std::size_t count = rows_in(chunk);
    kernels::row_side theirs = kernel_side(device_.given, device_.memory);
    if (device_.numbers.empty()) {
      theirs.data = theirs.address(first);
    } else {
      use_table(theirs, block.data.get() + table_offset(chunk),
                device_.numbers.subspan(first, count));
    }
    if (is_one_range(device_, row_bytes_)) {
      auto* range = reinterpret_cast<std::byte*>(theirs.data);
      submit({up_ ? range : block.data.get(), up_ ? block.data.get() : range, count * row_bytes_},
             with_.facts.route_for(count * row_bytes_), with_.stream().handle());
      return;
    }
    const kernels::row_side ours{address_of(block.data.get()), count,
                                 static_cast<kernels::i64>(row_bytes_)};
    launch_rows({up_ ? theirs : ours, up_ ? ours : theirs, count, row_bytes_},
                traffic_between(!up_, up_), with_.stream());
  }

 private:
  [[nodiscard]] std::size_t entry_bytes() const {
    return device_.numbers.empty() ? 0 : sizeof(std::uint64_t);
  }
  [[nodiscard]] std::size_t rows_in(std::size_t chunk) const {
    return std::min(rows_a_chunk_, count_ - (chunk * rows_a_chunk_));
  }
  [[nodiscard]] std::size_t table_offset(std::size_t chunk) const {
    return round_up(rows_in(chunk) * row_bytes_, 16);
  }
  [[nodiscard]] std::byte* host_row(std::size_t position) const {
    const std::uint64_t row = host_.numbers.empty() ? position : host_.numbers[position];
    return static_cast<std::byte*>(host_.given.data) +
           (static_cast<std::ptrdiff_t>(row) * host_.given.pitch_bytes);
  }

  void move_rows(std::size_t first, std::size_t count, std::byte* packed, cache_use how) const {
    constexpr std::size_t ahead = 12;  // Each row is a cache miss of its own.
    for (std::size_t i = first; i < first + count; ++i, packed += row_bytes_) {
      const std::byte* coming = host_row(std::min(i + ahead, count_ - 1));
      __builtin_prefetch(coming);
      __builtin_prefetch(coming + std::min<std::size_t>(row_bytes_ - 1, 64));
      copy_bytes(up_ ? packed : host_row(i), up_ ? host_row(i) : packed, row_bytes_, how);
    }
    publish(how);
  }

  const execution& with_;
  bool up_;
  const indexed_rows::operand& host_;
  const indexed_rows::operand& device_;
  std::size_t count_;
  std::size_t row_bytes_;
  std::size_t rows_a_chunk_;
};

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

void launch_rows(kernels::rows_arguments rows, traffic kind, const stream_scope& stream,
                 std::uintptr_t skew) {
  const std::size_t runs = rows.layers * rows.runs;
  const std::size_t end = rows.first + rows.count;
  const std::size_t most_rows = divide_up(most_bytes_a_launch(kind), runs * rows.run_bytes);
  skew |= (rows.dst.data ^ rows.src.data) |
          static_cast<std::uintptr_t>(rows.dst.pitch_bytes | rows.src.pitch_bytes);
  for (; rows.first < end; rows.first += rows.count) {
    rows.count = std::min<std::size_t>(most_rows, end - rows.first);
    rows.segment_bytes = segment_bytes(rows.count * runs * rows.run_bytes);
    const std::size_t warps = rows.count * runs * divide_up(rows.run_bytes, rows.segment_bytes);
    launch(rows,
           blocks_for(warps * kernels::warp_size, kind, stream, bytes_a_warp(rows.run_bytes, skew)),
           stream);
  }
}

std::shared_ptr<const late_error> execute(const execution& with, const indexed_rows& job,
                                          const std::optional<layered_bounce>& bounce) {
  if (job.chosen != path::direct) {
    const bool up = job.chosen == path::upload;
    const bool needs_kernel = !is_one_range(up ? job.dst : job.src, job.parts.front().nbytes);
    (up ? run_upload : run_download)(with.call, staged_rows{with, job},
                                     needs_kernel ? last_resort::pinned : with.staging());
    return {};
  }
  std::shared_ptr<std::uint64_t> flag;
  if (job.dst.device_index || job.src.device_index) with.call.attach(flag = new_index_flag());
  kernels::rows_arguments indices{for_kernel(with.call, job.dst), for_kernel(with.call, job.src),
                                  job.count, 0};
  indices.bad_index = address_of(flag.get());
  if (!job.claims.empty()) {
    submit_zeros(job.claims, with.stream().handle());
    indices.claims = address_of(job.claims.data());
    indices.claim_bits = std::countr_zero(job.claims.size() / sizeof(std::uint64_t));
  }
  execute_layers(with, job, bounce, indices);
  for (const auto& [offset, nbytes] : job.parts) {
    kernels::rows_arguments rows = indices;
    rows.run_bytes = nbytes;
    rows.dst.data += offset;
    rows.src.data += offset;
    launch_rows(rows, traffic_between(on_host(job.dst.memory.kind), on_host(job.src.memory.kind)),
                with.stream());
  }
  return flag ? report_bad_index(flag) : nullptr;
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
