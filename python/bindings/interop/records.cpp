#include "interop/matching.hpp"

namespace bindings {

std::vector<sc::row_part> written_parts(const operand& dst) {
  std::vector<sc::row_part> parts;
  if (dst.ours != nullptr || !dst.type.dtype.has_fields()) return parts;
  for (const py::handle each :
       invoke(imported("streamcopy._interop.dtypes", "field_runs"), dst.type.dtype)) {
    const auto [offset, nbytes] = each.cast<std::pair<std::size_t, std::size_t>>();
    parts.push_back({offset, nbytes});
  }
  return parts;
}

void view_pairs::add_parts(operand& dst, operand& src, std::span<const sc::row_part> parts) {
  if (dst.type.nbytes() != src.type.nbytes()) {
    raise(PyExc_ValueError, src.name, " has ", src.type.nbytes(), " bytes but ", dst.name, " has ",
          dst.type.nbytes(), "; slice one to match");
  }
  const std::ptrdiff_t record_bytes = dst.type.dtype.itemsize();
  const std::size_t count = dst.type.nbytes() / static_cast<std::size_t>(record_bytes);
  const auto part_of = [&](operand& whole, const sc::row_part& part) {
    sc::view some = whole.view();
    std::ptrdiff_t byte_step = 1;
    if (whole.strides.empty()) {
      some.dimensions = {{count, record_bytes}};
    } else if (whole.plain_bytes()) {
      byte_step = whole.strides[0];
      some.dimensions = {{count, record_bytes * byte_step}, {part.nbytes, byte_step}};
    }
    some.run_bytes = byte_step == 1 ? part.nbytes : 1;
    some.data = static_cast<std::byte*>(some.data) +
                (static_cast<std::ptrdiff_t>(part.offset_bytes) * byte_step);
    return some;
  };
  for (const sc::row_part& each : parts) {
    if (count == 0 || each.nbytes == 0) continue;
    dsts.push_back(part_of(dst, each));
    srcs.push_back(part_of(src, each));
  }
}

}  // namespace bindings
