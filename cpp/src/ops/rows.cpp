#include "driver/pointers.hpp"
#include "layout/overlap.hpp"
#include "ops/row_call.hpp"

namespace streamcopy {

using namespace detail;

namespace {

void refuse_dependence(const row_operand& dst, const row_operand& src, std::size_t row_bytes) {
  if (!dst.bounds.meets(src.bounds)) return;
  long_loop loop;
  std::vector<tagged_range> written;
  reserve_table(written, dst.selected());
  for (std::size_t i = 0; i < dst.selected(); ++i, loop.step()) {
    written.push_back({{address_of(dst.address(i)), row_bytes}, i});
  }
  const destination_set destinations{std::move(written)};
  for (std::size_t i = 0; i < src.selected(); ++i, loop.step()) {
    if (const auto writer = destinations.meeting({address_of(src.address(i)), row_bytes})) {
      refuse_dependent_rows(src.row(i), dst.row(*writer));
    }
  }
}

}  // namespace

transfer copy_rows(const rows& dst_rows, const rows& src_rows, std::size_t row_bytes,
                   stream_ref stream, batch_options options) {
  check_parts(options.parts, row_bytes);
  const row_part whole{0, row_bytes};
  if (options.parts.empty()) options.parts = {&whole, 1};
  const stream_scope scope{stream, implied_device(stream, dst_rows.data, src_rows.data)};
  row_call current{{dst_rows, row_bytes, side::dst, scope},
                   {src_rows, row_bytes, side::src, scope},
                   row_bytes,
                   scope,
                   options,
                   gather_facts(scope, options.kernel),
                   {{dst_rows.within.state, access::write}, {src_rows.within.state, access::read}}};
  const row_operand& dst = current.dst;
  const row_operand& src = current.src;
  check_pairing(dst, src, row_bytes);
  check_distinct(dst.numbers, dst_rows.count);
  report_read(src_rows.was_read, dst.memory, src.memory, options.read, scope.capturing());
  if (!dst.device_index && !src.device_index) refuse_dependence(dst, src, row_bytes);
  return current.run();
}

}  // namespace streamcopy
