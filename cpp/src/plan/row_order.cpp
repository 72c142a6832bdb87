// What the order of a call's rows may and may not change.
#include "layout/overlap.hpp"
#include "plan/rows.hpp"
#include "support/waiting.hpp"

#include <numeric>

namespace streamcopy::detail {
namespace {

[[noreturn]] void refuse_dependent_rows(std::uint64_t src_row, std::uint64_t dst_row) {
  refuse("row ", src_row, " of src overlaps row ", dst_row, " of dst, which this call writes; ",
         "rows are copied in no fixed order, so use separate calls");
}

}  // namespace

void refuse_dependence(const row_geometry& rows, const row_selection& dst,
                       const row_selection& src) {
  if (!rows.may_overlap) return;
  const std::size_t runs = dst.count * (rows.in_place ? 1 : rows.one_row.count);
  if (runs > most_runs_as_pieces && !rows.plain) {
    refuse("dst and src share a range of memory, in too many parts to compare; copy fewer rows");
  }
  long_loop loop;
  const auto for_each_run = [&](auto visit) {
    for (std::size_t i = 0; i < dst.count; ++i, loop.step()) {
      if (rows.in_place) {  // A row then meets only itself.
        visit({dst.row(i), 1}, {src.row(i), 1}, i);
        continue;
      }
      for (const layer_group& group : rows.groups) {
        group.for_each_run(dst.row(i), src.row(i),
                           [&](const std::byte* to, const std::byte* from, const layer_pair&) {
                             loop.step();
                             visit({address_of(to), group.row.run_bytes},
                                   {address_of(from), group.row.run_bytes}, i);
                           });
      }
    }
  };
  std::vector<tagged_range> written;
  reserve_table(written, runs);
  for_each_run([&](byte_range to, byte_range, std::size_t i) { written.push_back({to, i}); });
  const destination_set destinations{std::move(written)};
  for_each_run([&](byte_range, byte_range from, std::size_t i) {
    if (const auto writer = destinations.meeting(from)) {
      refuse_dependent_rows(src.row(i), dst.row(*writer));
    }
  });
}

void sort_by_host_rows(const row_geometry& rows, row_selection& dst, row_selection& src) {
  if (rows.plain || rows.groups.empty()) return;
  const bool down = on_host(rows.groups.front().layers.front().dst_memory->kind);
  row_selection& host = down ? dst : src;
  row_selection& far = down ? src : dst;
  if (host.numbers.empty() || std::ranges::is_sorted(host.numbers)) return;
  const auto [lowest, highest] = std::ranges::minmax(host.numbers);
  if (highest - lowest + 1 != host.count) return;
  row_numbers partners(host.count);
  std::ranges::fill(partners, UINT64_MAX);
  for (std::size_t i = 0; i < partners.size(); ++i) partners[host.numbers[i] - lowest] = far.row(i);
  if (std::ranges::find(partners, UINT64_MAX) != partners.end()) return;  // A source row repeats.
  std::iota(host.numbers.begin(), host.numbers.end(), lowest);
  far.numbers = std::move(partners);
}

}  // namespace streamcopy::detail
