#include "api/call.hpp"
#include "api/module.hpp"
#include "runtime/fast_calls.hpp"

// What `streamcopy.rmm` is built on.
namespace bindings {
namespace {

/// Asks for a buffer as RMM's typed arguments do, so that the same objects raise the same errors.
py::object count_bytes(py::handle object, py::handle given_name, py::handle to_write) {
  const char* name = PyUnicode_AsUTF8(given_name.ptr());
  if (name == nullptr) throw python_error{};
  const bool writable = to_bool(to_write, {"writable"});
  Py_buffer buffer{};
  const int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (writable ? PyBUF_WRITABLE : 0);
  if (PyObject_CheckBuffer(object.ptr()) == 0) {
    raise(PyExc_TypeError, name, " is a ", Py_TYPE(object.ptr())->tp_name,
          "; pass a bytes-like object");
  }
  if (PyObject_GetBuffer(object.ptr(), &buffer, flags) != 0) throw python_error{};
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held{&buffer, PyBuffer_Release};
  const std::string_view format{buffer.format != nullptr ? buffer.format : "B"};
  if (buffer.ndim != 1 || buffer.itemsize != 1 ||
      format.find_first_of("Bcs?") == std::string_view::npos) {
    raise(PyExc_ValueError, name, " has ", buffer.ndim, " dimensions and the format '", format,
          "'; pass one dimension of unsigned bytes, such as array.view('u1').ravel()");
  }
  return py::int_{buffer.len};
}

/// Each side is an address, or an object whose first bytes are meant.
py::object copy_prefix(py::handle dst, py::handle src, py::handle nbytes, py::handle stream,
                       py::handle keep, py::handle wait) {
  const std::size_t count = to_unsigned(nbytes, {"count"});
  const bool waits = wait && to_bool(wait, {"wait"});
  call current{stream, follow::producers};
  std::array<std::optional<operand>, 2> operands;
  const auto side = [&](py::handle given, const char* name, use how) {
    if (PyLong_Check(given.ptr())) {
      return sc::view{reinterpret_cast<void*>(to_unsigned(given, {name})), count};
    }
    operand& used = operands.at(how == use::write ? 0 : 1).emplace(given, label{name});
    current.add(used, how);
    if (!used.strides.empty() || used.type.nbytes() < count) {
      raise(PyExc_ValueError, name, " does not have ", count, " contiguous bytes");
    }
    sc::view first = used.view();
    first.run_bytes = count;
    return first;
  };
  const sc::destination to = side(dst, "dst", use::write);
  const sc::view from = side(src, "src", use::read);
  if (!omitted(keep)) current.keep(keep);
  return current.start([&](const call_terms& terms) {
    sc::transfer queued =
        sc::copy(to, from, terms.stream, terms.for_copy(sc::read_mode::automatic));
    if (waits) std::exchange(queued, {}).wait();
    return queued;
  });
}

}  // namespace

void bind_rmm(py::module_& module) {
  define<count_bytes>(module, "count_bytes(buffer, name, writable)", "The size of a host buffer.");
  define<copy_prefix>(module, "copy_prefix(dst, src, nbytes, stream, keep=None, wait=False)",
                      "`copy` for the first bytes of objects or addresses.");
}

}  // namespace bindings
