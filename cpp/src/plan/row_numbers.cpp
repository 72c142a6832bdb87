#include "kernels/indices.hpp"
#include "plan/rows.hpp"
#include "support/basics.hpp"
#include "support/message.hpp"
#include "support/waiting.hpp"

#include <algorithm>
#include <optional>

namespace streamcopy::detail {
namespace {

constexpr std::size_t rows_a_step = 256 * kib;  // Between checks for an interrupt.

std::optional<std::uint64_t> find_repeat(const row_numbers& numbers, std::size_t count) {
  long_loop loop;
  constexpr std::size_t few = 128;
  // Few rows of a large table: a bitmap would cost more.
  if (count / 1024 > numbers.size() || (count > 64 * few && numbers.size() <= 2 * few)) {
    row_numbers sorted = numbers;
    std::ranges::sort(sorted, {}, [&](std::uint64_t row) {
      loop.step();
      return row;
    });
    const auto found = std::ranges::adjacent_find(sorted);
    return found != sorted.end() ? std::optional{*found} : std::nullopt;
  }
  inline_vector<std::uint64_t, few> seen(divide_up(count, 64));
  interrupt_poll interrupt;
  for (std::size_t first = 0; first < numbers.size(); first += rows_a_step) {
    if (first > 0) interrupt();
    for (const std::uint64_t row :
         std::span{numbers}.subspan(first, std::min(rows_a_step, numbers.size() - first))) {
      const std::uint64_t bit = std::uint64_t{1} << (row % 64);
      if ((seen[row / 64] & bit) != 0) return row;
      seen[row / 64] |= bit;
    }
  }
  return {};
}

template <class Integer>
void append(row_numbers& numbers, const void* data, std::size_t count) {
  const auto* next = static_cast<const Integer*>(data) + numbers.size();
  numbers.append(next, next + count);
}

}  // namespace

row_numbers read_rows(const row_index& index) {
  row_numbers numbers;
  reserve_table(numbers, index.count);
  const auto* first = static_cast<const char*>(index.data);
  interrupt_poll interrupt;
  const bool packed =
      index.stride_bytes == index.item_bytes && address_of(first) % index.item_bytes == 0;
  while (numbers.size() < index.count) {
    if (!numbers.empty()) interrupt();
    const std::size_t count = std::min(rows_a_step, index.count - numbers.size());
    if (packed && index.item_bytes == 8) {
      append<std::uint64_t>(numbers, first, count);
    } else if (packed && index.item_bytes == 4 && index.is_signed) {
      append<std::int32_t>(numbers, first, count);
    } else {
      for (const std::size_t end = numbers.size() + count; numbers.size() < end;) {
        numbers.push_back(kernels::read_index(first + (std::ssize(numbers) * index.stride_bytes),
                                              index.item_bytes, index.is_signed));
      }
    }
  }
  return numbers;
}

void check_range(const row_numbers& numbers, bool is_signed, std::size_t count, const char* side) {
  std::uint64_t outside = 0;  // Its top bit, found with no branch so that the loop is vectorised.
  for (const std::uint64_t row : numbers) outside |= row | (count - 1 - row);
  if (outside >> 63 == 0) return;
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
