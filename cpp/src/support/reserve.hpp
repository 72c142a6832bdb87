#pragma once

#include "support/basics.hpp"

#include <sys/mman.h>

namespace streamcopy::detail {

/// `reserve` for a table that may be very long. malloc maps such a block afresh for each call, and
/// faulting it in by small pages takes as long as the rest of the call.
template <class Table>
void reserve_table(Table& table, std::size_t count) {
  using T = Table::value_type;
  constexpr std::size_t huge_page = 2 * mib;
  table.reserve(count);
  if (count * sizeof(T) < 2 * huge_page) return;
  const std::uintptr_t begin = round_up(address_of(table.data()), huge_page);
  const std::uintptr_t end =
      (address_of(table.data()) + (count * sizeof(T))) / huge_page * huge_page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Only a hint.
}

}  // namespace streamcopy::detail
