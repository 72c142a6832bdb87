#include "ops/row_operand.hpp"

#include "driver/pointers.hpp"

#include <bit>
#include <cstdlib>

namespace streamcopy::detail {
namespace {

byte_range span_of(const void* data, std::size_t count, std::ptrdiff_t stride,
                   std::size_t item_bytes) {
  if (data == nullptr) return {0, item_bytes};
  const std::size_t reach = (count - 1) * static_cast<std::size_t>(std::abs(stride));
  return {address_of(data) - (stride < 0 ? reach : 0), reach + item_bytes};
}

}  // namespace

row_operand::row_operand(const rows& operand, std::size_t row_bytes, side which,
                         const stream_scope& stream)
    : given{operand} {
  const bool writes = which == side::dst;
  const char* name = writes ? "dst" : "src";
  const char* index_name = writes ? "dst_index" : "src_index";
  if (given.count > 0 && row_bytes > 0) {
    bounds = span_of(given.data, given.count, given.pitch_bytes, row_bytes);
    memory = inspect({stream, writes}, bounds.begin, bounds.nbytes, {name}, given.on_device);
  }
  const row_index index = given.index.value_or(row_index{});
  if (index.count == 0) return;
  if (!std::has_single_bit(index.item_bytes) || index.item_bytes > 8) {
    refuse(index_name, " has entries of ", +index.item_bytes, " bytes; use 1, 2, 4 or 8");
  }
  const auto range = span_of(index.data, index.count, index.stride_bytes, index.item_bytes);
  const auto facts =
      inspect({stream, false}, range.begin, range.nbytes, {index_name}, index.on_device);
  if (on_host(facts.kind) && !facts.device_writes) {
    numbers = read_rows(index);
    check_range(numbers, index.is_signed, given.count, name);
  } else {
    device_index = facts;
  }
}

view row_operand::whole(std::size_t row_bytes) const {
  view all{given.data, row_bytes};
  all.dimensions = {{given.count, given.pitch_bytes}};
  all.on_device = given.on_device;
  all.within = given.within;
  all.was_read = given.was_read;
  return all;
}

view row_operand::index_view() const {
  const row_index index = given.index.value_or(row_index{});
  view all{index.data, index.item_bytes};
  all.dimensions = {{index.count, index.stride_bytes}};
  all.on_device = index.on_device;
  all.within = index.within;
  return all;
}

void check_pairing(const row_operand& dst, const row_operand& src, std::size_t row_bytes) {
  if (dst.selected() != src.selected()) {
    refuse(dst.given.index ? "dst_index" : "dst", " gives ", dst.selected(), " rows but ",
           src.given.index ? "src_index" : "src", " gives ", src.selected(), "; make them equal");
  }
  const std::ptrdiff_t pitch = dst.given.pitch_bytes;
  if (dst.given.count > 1 && static_cast<std::size_t>(std::abs(pitch)) < row_bytes) {
    refuse("the rows of dst overlap: they have ", row_bytes, " bytes and a pitch of ", pitch,
           "; write to a view in which each row has its own memory");
  }
}

void check_parts(std::span<const row_part> parts, std::size_t nbytes) {
  for (const auto& [offset, part_bytes] : parts) {
    if (part_bytes > 0 && offset < nbytes && part_bytes <= nbytes - offset) continue;
    refuse("parts has ", part_bytes, " bytes at offset ", offset, " of a row of ", nbytes,
           "; each must be non-empty and within the row");
  }
}

void refuse_dependent_rows(std::uint64_t src_row, std::uint64_t dst_row) {
  refuse("row ", src_row, " of src overlaps row ", dst_row,
         " of dst, which this call writes; rows ",
         "are copied in no fixed order, so use separate calls");
}

}  // namespace streamcopy::detail
