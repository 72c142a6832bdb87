#include "plan/row_numbers.hpp"

#include "kernels/indices.hpp"
#include "support/message.hpp"
#include "support/reserve.hpp"
#include "support/waiting.hpp"

#include <algorithm>
#include <optional>

namespace streamcopy::detail {
namespace {

std::optional<std::uint64_t> find_repeat(const row_numbers& numbers, std::size_t count) {
  long_loop loop;
  if (count / 1024 > numbers.size()) {  // Few rows of a huge table: a bitmap would cost more.
    row_numbers sorted = numbers;
    std::ranges::sort(sorted, {}, [&](std::uint64_t row) {
      loop.step();
      return row;
    });
    const auto found = std::ranges::adjacent_find(sorted);
    return found != sorted.end() ? std::optional{*found} : std::nullopt;
  }
  std::vector<bool> seen(count);
  for (const std::uint64_t row : numbers) {
    loop.step();
    if (seen[row]) return row;
    seen[row] = true;
  }
  return {};
}

}  // namespace

row_numbers read_rows(const row_index& index) {
  row_numbers numbers;
  reserve_table(numbers, index.count);
  const auto* first = static_cast<const char*>(index.data);
  interrupt_poll interrupt;
  for (std::size_t i = 0; i < index.count;) {
    if (i > 0) interrupt();
    numbers.resize(std::min(index.count, i + (256 * kib)));
    for (std::uint64_t& row : std::span{numbers}.subspan(i)) {
      row = kernels::read_index(first + (static_cast<std::ptrdiff_t>(i++) * index.stride_bytes),
                                index.item_bytes, index.is_signed);
    }
  }
  return numbers;
}

void check_range(const row_numbers& numbers, bool is_signed, std::size_t count, const char* side) {
  const auto bad = std::ranges::find_if(numbers, [&](std::uint64_t row) { return row >= count; });
  if (bad == numbers.end()) return;
  throw std::out_of_range{
      message(side, "_index[", bad - numbers.begin(), "] is ",
              is_signed ? message(static_cast<std::int64_t>(*bad)) : message(*bad), " but ", side,
              " has ", count, " rows; indices count from 0")};
}

void check_distinct(const row_numbers& numbers, std::size_t count) {
  const auto row = find_repeat(numbers, count);
  if (!row) return;
  const auto first = std::ranges::find(numbers, *row);
  const auto second = std::find(first + 1, numbers.end(), *row);
  refuse("dst_index[", first - numbers.begin(), "] and dst_index[", second - numbers.begin(),
         "] are both ", *row, "; rows are copied in no fixed order, so name each one once");
}

}  // namespace streamcopy::detail
