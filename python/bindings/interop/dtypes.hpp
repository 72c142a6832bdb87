#pragma once

#include "interop/dlpack.hpp"
#include "runtime/release.hpp"

#include <pybind11/numpy.h>

// Every element type is a NumPy dtype. `streamcopy._interop.dtypes` does the mapping, and the
// answers are cached here.
namespace bindings {

using extents = inline_vector<std::int64_t, 4>;

/// The shape and type of a row-major array.
struct array_type {
  extents shape;
  py::dtype dtype;

  /// Throws if the size overflows.
  [[nodiscard]] std::size_t nbytes() const;
};

[[nodiscard]] py::dtype byte_dtype();

/// From a caller's `shape` and `dtype` arguments.
[[nodiscard]] array_type to_array_type(py::handle shape, py::handle dtype);

/// From a name, a type string, a type or a dtype.
[[nodiscard]] py::dtype to_dtype(py::handle spelling);

[[nodiscard]] py::dtype to_dtype(dlpack::data_type type, operand_name name);

/// Raises `BufferError` if DLPack has none.
[[nodiscard]] dlpack::data_type to_dlpack_type(const py::dtype& dtype);

/// Throws for a dtype whose elements are references.
void refuse_references(const py::dtype& dtype, operand_name name);

[[nodiscard]] bool same_dtype(const py::dtype& one, const py::dtype& other);

[[nodiscard]] py::tuple to_tuple(const extents& shape);

}  // namespace bindings
