#include "pieces/batch.hpp"
#include "pieces/kernel.hpp"
#include "pieces/row_numbers.hpp"
#include "support/message.hpp"
#include "support/trace.hpp"

#include <streamcopy/memory.hpp>

#include <bit>
#include <cstdlib>
#include <cstring>

namespace streamcopy {

using namespace detail;

namespace {

byte_range span_of(const void* data, std::size_t count, std::ptrdiff_t stride,
                   std::size_t item_bytes) {
  if (data == nullptr) return {0, item_bytes};
  return layout{nullptr, static_cast<const std::byte*>(data), item_bytes, {{count, 0, stride}}}
      .bounds(side::src);
}

/// One side of the call, checked as far as the host can see it.
struct row_operand {
  const rows& given;
  const char* name;
  byte_range bounds{};
  memory_facts memory{};
  std::optional<memory_facts> device_index{};
  row_numbers numbers{};  // Empty without an index, and while it is on the device.

  row_operand(const rows& operand, std::size_t row_bytes, const char* side_name,
              const char* index_name)
      : given{operand}, name{side_name} {
    if (given.count > 0 && row_bytes > 0) {
      bounds = span_of(given.data, given.count, given.pitch_bytes, row_bytes);
      memory = inspect(bounds.begin, bounds.nbytes, {name}, given.on_device);
    }
    const row_index index = given.index.value_or(row_index{});
    if (index.count == 0) return;
    if (!std::has_single_bit(index.item_bytes) || index.item_bytes > 8) {
      refuse(index_name, " has entries of ", +index.item_bytes, " bytes; use 1, 2, 4 or 8");
    }
    const auto range = span_of(index.data, index.count, index.stride_bytes, index.item_bytes);
    const auto facts = inspect(range.begin, range.nbytes, {index_name});
    if (on_host(facts.kind)) {
      numbers = read_rows(index);
      check_range(numbers, index.is_signed, given.count, name);
    } else {
      device_index = facts;
    }
  }

  [[nodiscard]] std::size_t selected() const {
    return given.index ? given.index->count : given.count;
  }
  [[nodiscard]] std::uint64_t row(std::size_t position) const {
    return numbers.empty() ? position : numbers[position];
  }
  [[nodiscard]] std::byte* address(std::size_t position) const {
    return static_cast<std::byte*>(given.data) +
           (static_cast<std::ptrdiff_t>(row(position)) * given.pitch_bytes);
  }
  [[nodiscard]] bool reachable_from(int device) const {
    return memory.reachable_from(device) && (!device_index || device_index->reachable_from(device));
  }

  /// Brings a device index to the host, which waits for the stream.
  void fetch_index(stream_ref stream, const batch_options& options) {
    if (!device_index || !given.index) return;
    row_index index = *given.index;
    view source{index.data, index.item_bytes};
    source.dimensions = {{index.count, index.stride_bytes}};
    std::vector<std::byte> bytes(source.nbytes());
    copy({bytes.data(), bytes.size()}, source, stream,
         {.held = options.held, .after = options.after});
    index.data = bytes.data();
    index.stride_bytes = index.item_bytes;
    numbers = read_rows(index);
  }

  [[nodiscard]] kernels::row_side for_kernel(guard& call) const {
    kernels::row_side result{
        address_of(given.data) + memory.device_offset, given.count, given.pitch_bytes, 0, 8, 8, 0};
    if (device_index && given.index) {
      result.index = address_of(given.index->data);
      result.index_stride_bytes = given.index->stride_bytes;
      result.index_bytes = given.index->item_bytes;
      result.index_signed = given.index->is_signed ? 1 : 0;
    } else if (!numbers.empty()) {
      const auto table = allocate_pinned(numbers.size() * 8);
      std::memcpy(table.get(), numbers.data(), numbers.size() * 8);
      call.attach(table);
      result.index = address_of(table.get());
    }
    return result;
  }
};

transfer run_kernel(const row_operand& dst, const row_operand& src, std::size_t row_bytes,
                    const stream_scope& stream, batch_options& options) {
  const std::size_t count = dst.selected();
  const trace_range range{"streamcopy.copy_rows", count * row_bytes};
  const auto flag = std::reinterpret_pointer_cast<std::uint64_t>(allocate_pinned(8));
  *flag = 0;
  guard call{stream, std::move(options.held), options.after};
  call.attach(flag);
  const std::size_t segment = segment_bytes(count * row_bytes);
  kernels::rows_arguments arguments{
      dst.for_kernel(call),  src.for_kernel(call), count, row_bytes, segment,
      address_of(flag.get())};
  launch(kernel_name::rows, &arguments, count * divide_up(row_bytes, segment) * kernels::warp_size,
         on_host(dst.memory.kind) || on_host(src.memory.kind), stream);
  transfer done = call.commit();
  transfer_access::report_bad_index(done, flag);
  return done;
}

void refuse_dependence(const row_operand& dst, const row_operand& src, std::size_t row_bytes) {
  if (!dst.bounds.meets(src.bounds)) return;
  std::vector<tagged_range> written(dst.selected());
  for (std::size_t i = 0; i < written.size(); ++i)
    written[i] = {{address_of(dst.address(i)), row_bytes}, i};
  const destination_set destinations{std::move(written)};
  for (std::size_t i = 0; i < src.selected(); ++i) {
    if (const auto writer = destinations.meeting({address_of(src.address(i)), row_bytes})) {
      refuse("row ", src.row(i), " of src overlaps row ", dst.row(*writer), " of dst, which this ",
             "call writes; rows are copied in no fixed order, so use separate calls");
    }
  }
}

transfer run_as_pieces(const row_operand& dst, const row_operand& src, std::size_t row_bytes,
                       const stream_scope& stream, batch_options& options) {
  const std::size_t count = row_bytes > 0 ? dst.selected() : 0;
  batch_call batch{stream, options, count};
  std::uint64_t bad_position = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if (dst.row(i) >= dst.given.count || src.row(i) >= src.given.count) {
      bad_position = i + 1;  // From a device index, so it is treated as the kernel would.
    } else {
      batch.add({{dst.address(i), src.address(i), row_bytes}, &dst.memory, &src.memory}, {"dst"},
                {"src"});
    }
  }
  transfer done = batch.run("streamcopy.copy_rows");
  if (bad_position != 0) {
    transfer_access::report_bad_index(done, std::make_shared<std::uint64_t>(bad_position));
  }
  return done;
}

}  // namespace

transfer copy_rows(const rows& dst_rows, const rows& src_rows, std::size_t row_bytes,
                   stream_ref stream, batch_options options) {
  const stream_scope scope{stream, implied_device(stream, dst_rows.data, src_rows.data)};
  row_operand dst{dst_rows, row_bytes, "dst", "dst_index"};
  row_operand src{src_rows, row_bytes, "src", "src_index"};
  if (dst.selected() != src.selected()) {
    refuse(dst_rows.index ? "dst_index" : "dst", " gives ", dst.selected(), " rows but ",
           src_rows.index ? "src_index" : "src", " gives ", src.selected(), "; make them equal");
  }
  if (dst_rows.count > 1 && static_cast<std::size_t>(std::abs(dst_rows.pitch_bytes)) < row_bytes) {
    refuse("the rows of dst overlap: they have ", row_bytes, " bytes and a pitch of ",
           dst_rows.pitch_bytes, "; write to a view in which each row has its own memory");
  }
  check_distinct(dst.numbers, dst_rows.count);
  if (row_bytes == 0) return run_as_pieces(dst, src, row_bytes, scope, options);
  if (!dst.device_index && !src.device_index) {
    refuse_dependence(dst, src, row_bytes);
    return run_as_pieces(dst, src, row_bytes, scope, options);
  }

  const bool snapshot = options.read == read_mode::now && on_host(src.memory.kind);
  const bool usable = options.kernel != kernel_use::never && !snapshot &&
                      dst.reachable_from(scope.device()) && src.reachable_from(scope.device());
  if (usable && why_no_kernel(scope, load_when::needed) == nullptr) {
    if (options.explain_only == nullptr) return run_kernel(dst, src, row_bytes, scope, options);
    *options.explain_only = {.api = api::kernel, .reason = "the index is on the device"};
    return {};
  }
  if (options.kernel == kernel_use::always) require_kernel(scope);
  scope.refuse_capture("without the kernel, reading a device index waits for the stream, which");
  if (options.explain_only != nullptr) {  // The rows are not known, so take them as scattered.
    for (row_operand* each : {&dst, &src}) {
      if (each->device_index) each->numbers.resize(each->selected());
    }
    run_as_pieces(dst, src, row_bytes, scope, options);
    options.explain_only->reason = "without the kernel, the host waits for the device index";
    return {};
  }
  dst.fetch_index(stream, options);
  src.fetch_index(stream, options);
  return run_as_pieces(dst, src, row_bytes, scope, options);
}

}  // namespace streamcopy
