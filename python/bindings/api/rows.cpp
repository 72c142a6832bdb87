#include "api/batches.hpp"
#include "api/module.hpp"
#include "interop/records.hpp"
#include "runtime/fast_calls.hpp"

#include <pybind11/stl.h>

namespace bindings {
namespace {

py::object to_index(py::handle given, const char* name) {
  if (device_array::from(given) != nullptr || is_native_integer_vector(given)) return share(given);
  return invoke(imported("streamcopy._operands", "to_index"), given, py::str{name});
}

sc::element_type to_element_type(const py::dtype& dtype, label name) {
  constexpr std::array names{"float16", "bfloat16", "float32", "float64", "int32", "int64"};
  static std::array<py::handle, names.size()> known;
  const auto* found = std::ranges::find_if(known, [&](py::handle each) { return each.is(dtype); });
  if (found != known.end()) return static_cast<sc::element_type>(found - known.begin());
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (!same_dtype(dtype, to_dtype(py::str{names[i]}))) continue;
    if (!known[i]) known[i] = dtype.inc_ref();
    return static_cast<sc::element_type>(i);
  }
  raise(PyExc_TypeError, name, " has dtype ", py::str{dtype}.cast<std::string>(),
        ", which add_rows cannot add; use float16, bfloat16, float32, float64, int32 or int64");
}

/// One side of a call on rows.
class row_side {
 public:
  row_side(py::handle array, const char* name, py::handle index, const char* index_name)
      : array_{array, {name}} {
    if (omitted(index)) return;
    index_object_ = to_index(index, index_name);
    index_.emplace(index_object_, label{index_name});
  }

  void offer_to(call& current) const {
    current.offer(array_);
    if (index_) current.offer(*index_);
  }

  sc::rows add_to(call& current, use how) {
    current.add(array_, how);
    const auto& shape = array_.type.shape;
    if (shape.empty()) raise(PyExc_ValueError, array_.name, " is 0-d, so it has no rows");
    row_ = {{shape.begin() + 1, shape.end()}, array_.type.dtype};
    std::int64_t run_bytes = row_.dtype.itemsize();
    for (std::size_t axis = array_.strides.size(); axis-- > 1; run_bytes *= shape[axis]) {
      if (shape[axis] == 1 || array_.strides[axis] == run_bytes) continue;
      raise(PyExc_ValueError, "the rows of ", array_.name, " are not contiguous; only the first ",
            "axis may have a pitch");
    }
    return {array_.data,
            static_cast<std::size_t>(shape[0]),
            array_.strides.empty() ? static_cast<std::ptrdiff_t>(row_.nbytes()) : array_.strides[0],
            add_index(current),
            array_.on_device,
            array_.buffer(),
            &array_.was_read};
  }

  /// The bytes in a row, which both sides must agree on.
  [[nodiscard]] std::size_t match(const row_side& src) const {
    const bool typed = !plain_bytes() && !src.plain_bytes();
    if (typed) require_same_dtype(array_, src.array_);
    if (row_.nbytes() != src.row_.nbytes() || (typed && row_.shape != src.row_.shape)) {
      raise(PyExc_ValueError, "a row of src has shape ", shown(to_tuple(src.row_.shape)), " (",
            src.row_.nbytes(), " bytes) but a row of dst has ", shown(to_tuple(row_.shape)), " (",
            row_.nbytes(), " bytes); slice one to match");
    }
    return row_.nbytes();
  }

  /// What `add_rows` needs of a row, which both sides must agree on.
  [[nodiscard]] sc::row_format match_numbers(const row_side& src) const {
    const sc::element_type type = to_element_type(row_.dtype, array_.name);
    require_same_dtype(array_, src.array_);
    return {type, match(src) / static_cast<std::size_t>(row_.dtype.itemsize())};
  }

  /// The bytes of a row that a write may touch. Empty if that is all of them.
  [[nodiscard]] std::vector<sc::row_part> written_parts() const {
    const auto of_one = bindings::written_parts(array_);
    const auto record_bytes = static_cast<std::size_t>(row_.dtype.itemsize());
    std::vector<sc::row_part> all;
    for (std::size_t at = 0; !of_one.empty() && at < row_.nbytes(); at += record_bytes) {
      for (const auto& [offset, nbytes] : of_one) all.push_back({at + offset, nbytes});
    }
    return all;
  }

 private:
  [[nodiscard]] bool plain_bytes() const {
    return row_.shape.size() == 1 && same_dtype(row_.dtype, byte_dtype());
  }

  std::optional<sc::row_index> add_index(call& current) {
    if (!index_) return {};
    operand& index = *index_;
    current.add(index, use::read);
    const auto& [shape, dtype] = index.type;
    if ((dtype.kind() != 'i' && dtype.kind() != 'u') || dtype.byteorder() == '>') {
      raise(PyExc_TypeError, index.name, " is ", shown(dtype), "; pass integers");
    }
    if (shape.size() != 1) {
      raise(PyExc_ValueError, index.name, " has shape ", shown(to_tuple(shape)), "; pass one axis");
    }
    index.was_read = !index.on_device;
    return sc::row_index{index.data,
                         static_cast<std::size_t>(shape[0]),
                         index.strides.empty() ? dtype.itemsize() : index.strides[0],
                         static_cast<std::uint8_t>(dtype.itemsize()),
                         dtype.kind() == 'i',
                         index.on_device,
                         index.buffer()};
  }

  operand array_;
  array_type row_;
  py::object index_object_;
  std::optional<operand> index_;
};

template <mode How>
py::object copy_rows(py::handle dst, py::handle src, py::handle stream, py::handle dst_index,
                     py::handle src_index, py::handle use_kernel) {
  sc::batch_options options{.kernel = to_kernel_use(use_kernel)};
  call current{stream, ordering_for(How)};
  row_side to{dst, "dst", dst_index, "dst_index"};
  row_side from{src, "src", src_index, "src_index"};
  to.offer_to(current);
  from.offer_to(current);
  const sc::rows targets = to.add_to(current, use::write);
  const sc::rows sources = from.add_to(current, use::read);
  const std::size_t row_bytes = to.match(from);
  const auto parts = to.written_parts();
  options.parts = parts;
  return finish(How, current, options, [&](sc::stream_ref handle, sc::batch_options complete) {
    return sc::copy_rows(targets, sources, row_bytes, handle, std::move(complete));
  });
}

template <mode How>
py::object add_rows(py::handle dst, py::handle src, py::handle stream, py::handle dst_index,
                    py::handle src_index, py::handle deterministic, py::handle wait_producer) {
  if (!dst_index)
    raise(PyExc_TypeError, "dst_index is missing; pass the row that each is added to");
  const bool fixed_order = deterministic && to_bool(deterministic, {"deterministic"});
  const follow ordering = to_ordering(wait_producer);
  call current{stream, How == mode::run ? ordering : follow::nothing};
  row_side to{dst, "dst", dst_index, "dst_index"};
  row_side from{src, "src", src_index, "src_index"};
  to.offer_to(current);
  from.offer_to(current);
  const sc::rows targets = to.add_to(current, use::write);
  const sc::rows sources = from.add_to(current, use::read);
  const sc::row_format format = to.match_numbers(from);
  if (How == mode::explain) {
    return make_plan(current.look([&](sc::stream_ref on) {
      return sc::explain_add(targets, sources, format, on, {fixed_order});
    }));
  }
  return current.start([&](const call_terms& terms) {
    return sc::add_rows(targets, sources, format, terms.stream,
                        {fixed_order, terms.held, terms.after, terms.wait_producer});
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
      "rows(dst, src, stream=None, *, dst_index=None, src_index=None, use_kernel=None)";
  define<copy_rows<mode::run>>(
      module, "copy_" + rest,
      "Do dst[dst_index] = src[src_index]. Host indices are read before the call returns.\n\n"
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
