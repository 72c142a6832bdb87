#include "api/module.hpp"
#include "api/row_sides.hpp"
#include "interop/operand.hpp"

#include <pybind11/stl.h>

namespace bindings {
namespace {

sc::element_type to_element_type(const py::dtype& dtype, operand_name name) {
  constexpr std::array names{"float16", "bfloat16", "float32", "float64", "int32", "int64"};
  static std::array<py::handle, names.size()> known;
  const auto* found = std::ranges::find_if(known, [&](py::handle each) { return each.is(dtype); });
  if (found != known.end()) return static_cast<sc::element_type>(found - known.begin());
  for (std::size_t i = 0; i < names.size(); ++i) {
    // Looking up bfloat16 imports ml_dtypes, which is slow.
    if (static_cast<sc::element_type>(i) == sc::element_type::bfloat16 && dtype.itemsize() != 2)
      continue;
    if (!same_dtype(dtype, to_dtype(py::str{names[i]}))) continue;
    if (!known[i]) known[i] = dtype.inc_ref();
    return static_cast<sc::element_type>(i);
  }
  raise(PyExc_TypeError, name, " has dtype ", py::str{dtype}.cast<std::string>(),
        ", which add_rows cannot add; use float16, bfloat16, float32, float64, int32 or int64");
}

template <mode How>
py::object copy_rows(py::handle dst, py::handle src, py::handle stream, py::handle dst_index,
                     py::handle src_index, py::handle given_axis, py::handle use_kernel,
                     py::handle wait_producer) {
  const sc::kernel_use kernel = to_kernel_use(use_kernel);
  python_call current{stream, ordering_for(How, wait_producer)};
  row_side to{dst, "dst", dst_index, "dst_index", true};
  row_side from{src, "src", src_index, "src_index", true};
  to.offer_to(current);
  from.offer_to(current);
  to.add_to(current, use::write);
  from.add_to(current, use::read);
  return with_core_rows(
      to, from, given_axis,
      [&](const auto& targets, const auto& sources, std::size_t extent, sc::read_mode read,
          std::span<const sc::row_part> parts) {
        return finish<How>(
            current, {.read = read, .kernel = kernel, .parts = parts},
            [&](auto on, auto& all) { return sc::explain_rows(targets, sources, extent, on, all); },
            [&](auto on, auto all) {
              return sc::copy_rows(targets, sources, extent, on, std::move(all));
            });
      });
}

template <mode How>
py::object add_rows(py::handle dst, py::handle src, py::handle stream, py::handle dst_index,
                    py::handle src_index, py::handle deterministic, py::handle wait_producer) {
  if (!dst_index)
    raise(PyExc_TypeError, "dst_index is missing; pass the row that each is added to");
  const bool fixed_order = deterministic && to_bool(deterministic, {"deterministic"});
  python_call current{stream, ordering_for(How, wait_producer)};
  row_side to{dst, "dst", dst_index, "dst_index", false};
  row_side from{src, "src", src_index, "src_index", false};
  to.offer_to(current);
  from.offer_to(current);
  to.add_to(current, use::write);
  from.add_to(current, use::read);
  const sc::rows targets = to.rows();
  const sc::rows sources = from.rows();
  const py::dtype& dtype = to.first().type.dtype;
  const sc::element_type type = to_element_type(dtype, {"dst"});
  require_same_dtype(to.first(), from.first());
  const sc::row_format format{type, to.match(from, 0) / static_cast<std::size_t>(dtype.itemsize())};
  if (How == mode::explain) {
    return make_plan(current.look([&](sc::stream_ref on) {
      return sc::explain_add(targets, sources, format, on, {fixed_order});
    }));
  }
  return current.start([&](core_arguments& terms) {
    return sc::add_rows(targets, sources, format, terms.stream,
                        {fixed_order, std::move(terms.held), terms.after, terms.wait_producer});
  });
}

/// Each side is an address, a count, a step in bytes, and the bytes of an entry or the width.
py::object add_like_aten(py::handle dst, py::handle src, py::handle index, py::handle type,
                         py::handle stream, py::handle deterministic) {
  const auto numbers = [](py::handle side) { return side.cast<std::array<std::size_t, 4>>(); };
  const auto to_rows = [](const std::array<std::size_t, 4>& side) {
    return sc::rows{
        reinterpret_cast<void*>(side[0]), side[1], static_cast<std::ptrdiff_t>(side[2]), {}, true};
  };
  const auto given = numbers(dst);
  const auto [entries, count, step_bytes, item_bytes] = numbers(index);
  sc::rows targets = to_rows(given);
  targets.index = {
      reinterpret_cast<const void*>(entries), count, static_cast<std::ptrdiff_t>(step_bytes),
      static_cast<std::uint8_t>(item_bytes),  true,  true};
  const sc::rows sources = to_rows(numbers(src));
  const sc::row_format format{static_cast<sc::element_type>(type.cast<std::uint8_t>()), given[3]};
  const sc::add_options options{.deterministic = to_bool(deterministic, {"deterministic"}),
                                .on_bad_index = sc::bad_index_policy::fail};
  const auto handle = to_stream(stream).handle;
  without_gil([&] { return sc::add_rows(targets, sources, format, handle, options); });
  return py::none{};
}

}  // namespace

void bind_rows(py::module_& module) {
  const std::string rest =
      "rows(dst, src, stream=None, *, dst_index=None, src_index=None, axis=0, use_kernel=None, "
      "wait_producer=True)";
  define<copy_rows<mode::run>>(
      module, "copy_" + rest,
      "Do dst[dst_index] = src[src_index] along `axis`. A list of arrays stands for their "
      "stack.\n\n"
      "Host indices are read before the call returns.\n"
      "A device index that is out of range skips its row, and `Transfer.wait` raises IndexError.");
  define<copy_rows<mode::explain>>(module, "explain_" + rest, explain_doc);

  const std::string adding =
      "(dst, src, stream=None, *, dst_index, src_index=None, deterministic=False, "
      "wait_producer=True)";
  define<add_rows<mode::run>>(
      module, "add_rows" + adding,
      "Do dst[dst_index[i]] += src[src_index[i]] for every i. Destinations may repeat.\n\n"
      "With `deterministic`, each destination's rows are summed in float32 or wider, in a fixed\n"
      "order, and rounded once. Indices are treated as in `copy_rows`.");
  define<add_rows<mode::explain>>(module, "explain_add" + adding,
                                  "Say which route `add_rows` would take, and why the earlier ones "
                                  "decline. It queues nothing.");
  define<add_like_aten>(module, "add_like_aten(dst, src, index, type, stream, deterministic)",
                        "`add_rows` that holds nothing, and asserts on a bad index.");
}

}  // namespace bindings
