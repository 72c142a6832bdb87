#include "interop/dtypes.hpp"

#include <algorithm>

namespace bindings {
namespace {

template <class Find>
py::dtype cached(py::handle key, Find find) {
  static const py::handle known = PyDict_New();
  if (PyObject* found = PyDict_GetItem(known.ptr(), key.ptr())) {
    return py::reinterpret_borrow<py::dtype>(found);
  }
  py::dtype result = find();
  if (PyDict_Size(known.ptr()) < 256) known[key] = result;
  return result;
}

std::int64_t to_extent(py::handle value) {
  const std::uint64_t extent = to_unsigned(value, {"shape"});
  if (!std::in_range<std::int64_t>(extent))
    raise(PyExc_ValueError, "shape has ", extent, ", too many");
  return static_cast<std::int64_t>(extent);
}

}  // namespace

std::size_t array_type::nbytes() const {
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  std::int64_t total = dtype.itemsize();
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(total, extent, &total)) {
      raise(PyExc_ValueError, "the shape ", shown(to_tuple(shape)), " fits no address space");
    }
  }
  return static_cast<std::size_t>(total);
}

py::dtype byte_dtype() {
  static const py::handle instance = py::dtype::of<std::uint8_t>().release();
  return py::reinterpret_borrow<py::dtype>(instance);
}

array_type to_array_type(py::handle shape, py::handle dtype) {
  array_type result{{}, dtype ? to_dtype(dtype) : byte_dtype()};
  refuse_references(result.dtype, {"dtype"});
  if (PySequence_Check(shape.ptr()) == 0) {
    result.shape = {to_extent(shape)};
  } else {
    for (const py::handle each : items_of(shape, "shape")) result.shape.push_back(to_extent(each));
  }
  return result;
}

py::dtype to_dtype(py::handle spelling) {
  if (py::isinstance<py::dtype>(spelling)) {
    auto given = py::reinterpret_borrow<py::dtype>(spelling);
    if (std::string_view{"biufc"}.find(given.kind()) != std::string_view::npos) return given;
  }
  const auto find = [&] {
    return invoke(imported("streamcopy._interop.dtypes", "to_dtype"), spelling);
  };
  // Dtypes that compare equal can still differ, so only names and types are cached.
  const bool cacheable = PyUnicode_CheckExact(spelling.ptr()) || PyType_Check(spelling.ptr());
  return cacheable ? cached(spelling, find) : py::dtype{find()};
}

py::dtype to_dtype(dlpack::data_type type, operand_name name) {
  return cached(py::int_{(std::int64_t{type.lanes - 1} << 16) | (type.code << 8) | type.bits}, [&] {
    return invoke(imported("streamcopy._interop.dtypes", "from_dlpack"), py::int_{type.code},
                  py::int_{type.bits}, py::int_{type.lanes}, py::str{message(name)});
  });
}

dlpack::data_type to_dlpack_type(const py::dtype& dtype) {
  static const py::handle known = PyDict_New();
  auto code = share(PyDict_GetItem(known.ptr(), dtype.ptr()));
  if (!code)
    known[dtype] = code = invoke(imported("streamcopy._interop.dtypes", "dlpack_code"), dtype);
  return {code.cast<std::uint8_t>(), static_cast<std::uint8_t>(8 * dtype.itemsize()), 1};
}

void refuse_references(const py::dtype& dtype, operand_name name) {
  constexpr std::uint64_t has_references = 1;
  if ((dtype.flags() & has_references) == 0) return;
  raise(PyExc_TypeError, name, " is ", shown(dtype), ", whose elements point to objects on the ",
        "host; convert it to a plain dtype");
}

bool same_dtype(const py::dtype& one, const py::dtype& other) {
  return one.is(other) || one.equal(other);
}

py::tuple to_tuple(const extents& shape) {
  py::tuple result{shape.size()};
  for (std::size_t i = 0; i < shape.size(); ++i)
    PyTuple_SET_ITEM(result.ptr(), i, py::int_{shape[i]}.release().ptr());
  return result;
}

}  // namespace bindings
