#include "api/module.hpp"
#include "api/python_call.hpp"

// What `streamcopy.rmm` is built on.
namespace bindings {
namespace {

/// Asks for a buffer as RMM's typed arguments do, so that the same objects raise the same errors.
std::size_t checked_size(py::handle object, const char* name, bool writable) {
  Py_buffer buffer{};
  const int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (writable ? PyBUF_WRITABLE : 0);
  if (PyObject_CheckBuffer(object.ptr()) == 0) {
    raise(PyExc_TypeError, "Argument '", name, "' has incorrect type: a bytes-like object is ",
          "required, not '", Py_TYPE(object.ptr())->tp_name, "'");
  }
  if (PyObject_GetBuffer(object.ptr(), &buffer, flags) != 0) throw python_error{};
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held{&buffer, PyBuffer_Release};
  constexpr const char* way_out = "; pass unsigned bytes, such as array.view('u1').ravel()";
  if (buffer.ndim != 1) {
    raise(PyExc_ValueError, "Buffer has wrong number of dimensions (expected 1, got ", buffer.ndim,
          ") in ", name, way_out);
  }
  const std::string_view format{buffer.format != nullptr ? buffer.format : "B"};
  if (buffer.itemsize != 1 || format.find_first_of("Bcs?") == std::string_view::npos) {
    raise(PyExc_ValueError, "Buffer dtype mismatch: ", name, " has the format '", format, "'",
          way_out);
  }
  return static_cast<std::size_t>(buffer.len);
}

py::object count_bytes(py::handle object, py::handle given_name, py::handle writable) {
  const char* name = PyUnicode_AsUTF8(given_name.ptr());
  if (name == nullptr) throw python_error{};
  return py::int_{checked_size(object, name, to_bool(writable, {"writable"}))};
}

/// All of `to_device` in one call, since each further one is a few percent of a small upload.
py::object to_rmm_buffer(py::handle buffer_class, py::handle src, py::handle stream) {
  static const py::handle keywords = py::make_tuple(interned("size"), interned("stream")).release();
  static const py::handle ptr = interned("ptr");
  const std::size_t nbytes = checked_size(src, "b", false);
  python_call current{stream, producers::waited_for};
  operand from{src, {"b"}};
  current.add(from, use::read);
  const py::int_ size{nbytes};
  const std::array values{size.ptr(), stream.ptr()};
  py::object buffer = checked(or_park(
      [&] { return PyObject_Vectorcall(buffer_class.ptr(), values.data(), 0, keywords.ptr()); }));
  auto* data = reinterpret_cast<void*>(to_unsigned(py::getattr(buffer, ptr), {"ptr"}));
  const sc::view source = from.view();
  const sc::transfer done = current.run([&](core_arguments& terms) {
    sc::transfer queued =
        sc::copy({data, nbytes}, source, terms.stream, terms.for_copy(sc::read_mode::automatic));
    if (terms.stream.is_default()) std::exchange(queued, {}).wait();
    return queued;
  });
  // RMM frees the buffer in this stream's order, so only a graph has to hold it.
  if (done.captured()) invoke(imported("streamcopy._core", "keep_alive"), stream, buffer);
  return buffer;
}

/// Each side is an address, or an object whose first bytes are meant.
py::object copy_prefix(py::handle dst, py::handle src, py::handle nbytes, py::handle stream,
                       py::handle keep, py::handle wait) {
  const std::size_t count = to_unsigned(nbytes, {"count"});
  const bool waits = wait && to_bool(wait, {"wait"});
  python_call current{stream, producers::waited_for};
  std::array<std::optional<operand>, 2> operands;
  const auto side = [&](py::handle given, const char* name, use how) {
    if (PyLong_Check(given.ptr())) {
      return sc::view{reinterpret_cast<void*>(to_unsigned(given, {name})), count};
    }
    operand& used = operands.at(how == use::write ? 0 : 1).emplace(given, operand_name{name});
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
  return current.start([&](core_arguments& terms) {
    sc::transfer queued =
        sc::copy(to, from, terms.stream, terms.for_copy(sc::read_mode::automatic));
    if (waits) std::exchange(queued, {}).wait();
    return queued;
  });
}

}  // namespace

void bind_rmm(py::module_& module) {
  define<count_bytes>(module, "count_bytes(buffer, name, writable)", "The size of a host buffer.");
  define<to_rmm_buffer>(module, "to_rmm_buffer(buffer_class, b, stream)",
                        "A new RMM buffer with a copy of host bytes.");
  define<copy_prefix>(module, "copy_prefix(dst, src, nbytes, stream, keep=None, wait=False)",
                      "`copy` for the first bytes of objects or addresses.");
}

}  // namespace bindings
