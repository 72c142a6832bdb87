#include "interop/operand.hpp"

// NumPy's arrays and the buffer protocol.
namespace bindings {

bool read_bytes(operand& into) {
  PyObject* raw = into.object.ptr();
  if (PyBytes_CheckExact(raw)) {
    into.data = PyBytes_AS_STRING(raw);
    into.type = {{PyBytes_GET_SIZE(raw)}, byte_dtype()};
    into.read_only = true;
    return true;
  }
  if (!PyByteArray_CheckExact(raw) && !PyMemoryView_Check(raw)) return false;
  auto exported = checked(PyMemoryView_FromObject(raw));
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(exported.ptr());
  if (buffer.ndim != 1 || std::string_view{buffer.format} != "B" || buffer.suboffsets != nullptr) {
    return false;
  }
  into.data = buffer.buf;
  into.type = {{buffer.shape[0]}, byte_dtype()};
  into.set_strides(buffer.strides, 1);
  into.read_only = buffer.readonly != 0;
  into.lease = std::move(exported);
  return true;
}

bool read_exact_numpy(operand& into) {
  static py::handle ndarray;
  if (!ndarray) ndarray = imported("numpy", "ndarray").release();
  if (!py::type::handle_of(into.object).is(ndarray)) return false;
  read_numpy(into, py::reinterpret_borrow<py::array>(into.object));
  return true;
}

void read_numpy(operand& into, const py::array& array) {
  into.data = const_cast<void*>(array.data());
  into.type = {{array.shape(), array.shape() + array.ndim()}, array.dtype()};
  refuse_references(into.type.dtype, into.name);
  into.set_strides(array.strides(), 1);
  into.read_only = !array.writeable();
}

}  // namespace bindings
