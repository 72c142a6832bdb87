#include "layout/ranges.hpp"

#include "layout/layout.hpp"

namespace streamcopy::detail {
namespace {

view moved_by(view whole, std::size_t steps, std::ptrdiff_t stride_bytes) {
  whole.data = at_offset(address_of(whole.data) + (steps * static_cast<std::size_t>(stride_bytes)));
  return whole;
}

void append_range(std::vector<view>& out, const view& whole, std::size_t begin,
                  std::size_t nbytes) {
  if (whole.dimensions.empty()) {
    out.emplace_back(moved_by(whole, begin, 1)).run_bytes = nbytes;
    return;
  }
  const std::ptrdiff_t stride_bytes = whole.dimensions.front().stride_bytes;
  view row = whole;
  row.dimensions.erase(row.dimensions.begin());
  const std::size_t row_bytes = row.nbytes();
  for (const std::size_t end = begin + nbytes; begin < end; begin += nbytes) {
    const std::size_t within = begin % row_bytes;
    if (within == 0 && end - begin >= row_bytes) {
      view& rows = out.emplace_back(moved_by(whole, begin / row_bytes, stride_bytes));
      rows.dimensions.front().extent = (end - begin) / row_bytes;
      nbytes = rows.nbytes();
    } else {
      nbytes = std::min(end - begin, row_bytes - within);
      append_range(out, moved_by(row, begin / row_bytes, stride_bytes), within, nbytes);
    }
  }
}

}  // namespace

view merged(view whole) {
  const layout bytes = pair_up(whole, {whole.data, whole.nbytes()});
  whole.run_bytes = bytes.run_bytes;
  whole.dimensions.clear();
  for (const axis& each : bytes.axes) whole.dimensions.push_back({each.extent, each.dst_stride});
  return whole;
}

std::vector<view> views_of_range(const view& whole, std::size_t begin, std::size_t nbytes) {
  std::vector<view> parts;
  append_range(parts, whole, begin, nbytes);
  return parts;
}

}  // namespace streamcopy::detail
