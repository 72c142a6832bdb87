#include "operand.hpp"

#include "device_array.hpp"

#include <algorithm>

namespace bindings {
namespace {

constexpr const char* helpers = "streamcopy._operands";

/// What `_operands.protocol_for` says of a type.
py::tuple protocol_for(PyTypeObject* type) {
  static const py::handle known = PyDict_New();
  const py::handle key{reinterpret_cast<PyObject*>(type)};
  if (PyObject* found = PyDict_GetItem(known.ptr(), key.ptr())) return share(found);
  auto answer = invoke(imported(helpers, "protocol_for"), key);
  if (PyDict_Size(known.ptr()) >= 64) PyDict_Clear(known.ptr());
  known[key] = answer;
  return answer;
}

const dlpack::exchange_api* exchange_api_in(py::handle capsule) {
  using api = dlpack::exchange_api;
  if (PyCapsule_IsValid(capsule.ptr(), api::capsule_name) == 0) return nullptr;
  const auto* found =
      static_cast<const api*>(PyCapsule_GetPointer(capsule.ptr(), api::capsule_name));
  while (found != nullptr && found->abi.major != 1) found = found->older;
  return found;
}

template <class Managed>
const Managed* inside(py::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::capsule_name) == 0) return nullptr;
  return static_cast<const Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::capsule_name));
}

}  // namespace

operand::operand(py::handle given, label given_name)
    : object{given}, name{given_name}, ours{device_array::from(given)} {
  static const py::handle array_interface = interned("__cuda_array_interface__");
  if (ours != nullptr) {
    data = ours->address();
    type = ours->type();
    on_device = true;
    device = ours->device();
    return;
  }
  if (Py_TYPE(object.ptr()) == py::detail::npy_api::get().PyArray_Type_) {
    read_numpy(py::reinterpret_borrow<py::array>(object));
    return;
  }
  if (read_bytes()) return;
  const py::tuple answer = protocol_for(Py_TYPE(object.ptr()));
  const py::handle protocol = PyTuple_GET_ITEM(answer.ptr(), 0);
  if (const auto* api = exchange_api_in(protocol)) {
    read_exchange(*api, PyTuple_GET_ITEM(answer.ptr(), 1) == Py_True);
  } else if (PyTuple_Check(protocol.ptr())) {
    read_attributes(PyTuple_GET_ITEM(protocol.ptr(), 0), PyTuple_GET_ITEM(protocol.ptr(), 1));
  } else if (protocol.ptr() == Py_True) {
    if (const auto interface = optional_attribute(object, array_interface))
      read_interface(interface);
  }
}

bool operand::read_bytes() {
  PyObject* raw = object.ptr();
  if (PyBytes_CheckExact(raw)) {
    data = PyBytes_AS_STRING(raw);
    type = {{PyBytes_GET_SIZE(raw)}, byte_dtype()};
    read_only = true;
    return true;
  }
  if (!PyByteArray_CheckExact(raw) && !PyMemoryView_Check(raw)) return false;
  auto exported = checked(PyMemoryView_FromObject(raw));
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(exported.ptr());
  if (buffer.ndim != 1 || std::string_view{buffer.format} != "B" || buffer.suboffsets != nullptr) {
    return false;
  }
  data = buffer.buf;
  type = {{buffer.shape[0]}, byte_dtype()};
  set_strides(buffer.strides, 1);
  read_only = buffer.readonly != 0;
  lease = std::move(exported);
  return true;
}

void operand::read_numpy(const py::array& array) {
  data = const_cast<void*>(array.data());
  type = {{array.shape(), array.shape() + array.ndim()}, array.dtype()};
  refuse_references(type.dtype, name);
  set_strides(array.strides(), 1);
  read_only = !array.writeable();
}

void operand::read_exchange(const dlpack::exchange_api& api, bool owns_its_memory) {
  dlpack::versioned_tensor* managed = nullptr;
  dlpack::tensor described{};
  const bool needs_lease = !owns_its_memory || api.describe_tensor == nullptr;
  if (or_park([&] {
        return needs_lease ? api.export_tensor(object.ptr(), &managed)
                           : api.describe_tensor(object.ptr(), &described);
      }) != 0) {
    const py::error_already_set cause;
    const std::string_view why{cause.what()};
    raise(PyExc_TypeError, name, " is no dense array in memory (", why.substr(0, why.find('\n')),
          ')');
  }
  if (needs_lease) {
    read_capsule(checked(dlpack::to_capsule(managed)));
    described = managed->described;
  } else {
    read_tensor(described);
  }
  // Only these can be one of PyTorch's lazily conjugated or negated views.
  const char kind = type.dtype.kind();
  if (kind == 'c' || !strides.empty() || type.nbytes() <= 8) {
    invoke(imported(helpers, "refuse_lazy_view"), object, py::str{text(name)});
  }
  if (!on_device) return;
  void* stream = nullptr;
  if (api.current_stream(dlpack::cuda, described.device, &stream) != 0) throw python_error{};
  producer = reinterpret_cast<std::uintptr_t>(stream);
}

void operand::read_capsule(py::object capsule) {
  using versioned = dlpack::versioned_tensor;
  const dlpack::tensor* tensor = nullptr;
  if (const auto* newer = inside<versioned>(capsule); newer != nullptr && newer->abi.major == 1) {
    tensor = &newer->described;
    read_only = (newer->flags & (versioned::read_only | versioned::is_copy)) != 0;
  } else if (const auto* older = inside<dlpack::legacy_tensor>(capsule)) {
    tensor = &older->described;
  } else {
    raise(PyExc_TypeError, name, ".__dlpack__() gave ", shown(capsule), ", no DLPack 1 capsule");
  }
  read_tensor(*tensor);
  lease = std::move(capsule);
}

void operand::read_tensor(const dlpack::tensor& tensor) {
  on_device = tensor.device_type == dlpack::cuda || tensor.device_type == dlpack::cuda_managed;
  if (!on_device && tensor.device_type != dlpack::cpu && tensor.device_type != dlpack::cuda_host) {
    raise(PyExc_TypeError, name, " is on DLPack device type ", tensor.device_type,
          "; move it to the host or to a CUDA device");
  }
  if (tensor.device_type == dlpack::cuda) device = tensor.device;
  data =
      reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset);
  type = {{tensor.shape, tensor.shape + tensor.ndim}, to_dtype(tensor.dtype, name)};
  set_strides(tensor.strides, type.dtype.itemsize());
}

void operand::read_interface(py::handle interface) {
  static const std::array keys{interned("data"),    interned("shape"),  interned("typestr"),
                               interned("strides"), interned("stream"), interned("mask")};
  std::array<py::object, keys.size()> values;
  for (std::size_t i = 0; i < keys.size() && PyDict_Check(interface.ptr()); ++i) {
    values[i] = share(PyDict_GetItem(interface.ptr(), keys[i].ptr()));
  }
  const auto& [memory, shape, typestr, steps, stream, mask] = values;
  if (!memory || !shape || !typestr || !PyTuple_Check(memory.ptr()) ||
      PyTuple_GET_SIZE(memory.ptr()) != 2) {
    raise(PyExc_TypeError, name, ".__cuda_array_interface__ is ", shown(interface),
          "; it must be a dict with shape, typestr and data=(address, read_only)");
  }
  if (!omitted(mask)) raise(PyExc_TypeError, name, " has a mask; copy its data and its mask apart");
  const py::handle address = PyTuple_GET_ITEM(memory.ptr(), 0);
  data = address.is_none() ? nullptr : reinterpret_cast<void*>(to_unsigned(address, name));
  read_only = PyObject_IsTrue(PyTuple_GET_ITEM(memory.ptr(), 1)) != 0;
  on_device = true;
  type = to_array_type(shape, typestr);
  if (type.dtype.kind() == 'V') {
    type.dtype = invoke(imported(helpers, "opaque_dtype"), object, interface);
    refuse_references(type.dtype, name);
  }
  if (!omitted(steps)) read_strides(steps);
  if (!omitted(stream)) producer = to_stream(stream).handle.integer();
}

void operand::read_attributes(py::handle attributes, py::handle current_stream) {
  static const py::handle ptr = interned("ptr");
  const auto values = invoke(attributes, object);
  const auto value = [&](Py_ssize_t i) { return py::handle{PyTuple_GET_ITEM(values.ptr(), i)}; };
  data = reinterpret_cast<void*>(to_unsigned(value(0), name));
  on_device = true;
  type = to_array_type(value(1), value(2));
  read_strides(value(3));
  producer = to_unsigned(py::getattr(invoke(current_stream), ptr), {"stream"});
}

void operand::read_strides(py::handle steps) {
  extents given;
  for (const py::handle each : items_of(steps, "strides")) {
    given.push_back(PyLong_AsLongLong(to_integer(each, name).ptr()));
  }
  if (given.size() != type.shape.size() || PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    raise(PyExc_ValueError, name, " has the strides ", shown(steps), " for the shape ",
          shown(to_tuple(type.shape)));
  }
  set_strides(given.data(), 1);
}

void operand::finish(sc::stream_ref stream, bool ordered) {
  const sc::relaxed_capture relaxed;  // The producer may wait for its data.
  const py::tuple answer = invoke(imported(helpers, "export"), object, py::str{text(name)},
                                  py::int_{stream.integer()}, py::bool_{ordered});
  const py::object exported = answer[0];
  if (py::isinstance<py::array>(exported)) {
    read_numpy(exported);
    lease = exported;
  } else {
    read_capsule(exported);
  }
  read_only = read_only || answer[1].cast<bool>();
}

void operand::set_strides(const std::int64_t* given, std::int64_t scale) {
  if (given == nullptr || type.nbytes() == 0) return;
  const auto& shape = type.shape;
  std::int64_t row_major = type.dtype.itemsize();
  std::size_t axis = shape.size();
  for (; axis > 0 && (shape[axis - 1] == 1 || given[axis - 1] * scale == row_major); --axis) {
    row_major *= shape[axis - 1];
  }
  if (axis == 0) return;
  strides.assign(given, given + shape.size());
  for (auto& each : strides) each *= scale;
}

void operand::require_writable() const {
  if (read_only) raise(PyExc_ValueError, name, " is read-only; pass writable memory");
  if (type.dtype.has_fields()) {
    invoke(imported(helpers, "refuse_field_view"), object, py::str{text(name)});
  }
}

bool operand::plain_bytes() const {
  return type.shape.size() == 1 && type.dtype.itemsize() == 1 && type.dtype.kind() == 'u';
}

sc::view operand::view() const {
  sc::view result{data, strides.empty() ? type.nbytes() : type.dtype.itemsize()};
  for (std::size_t i = 0; i < strides.size(); ++i) {
    result.dimensions.push_back({static_cast<std::size_t>(type.shape[i]), strides[i]});
  }
  result.on_device = on_device;
  if (ours != nullptr) result.allocated_on = ours->memory().known_device();
  return result;
}

void require_same_dtype(const operand& dst, const operand& src) {
  if (same_dtype(dst.type.dtype, src.type.dtype)) return;
  raise(PyExc_TypeError, src.name, " has dtype ", py::str{src.type.dtype}.cast<std::string>(),
        " but ", dst.name, " has ", py::str{dst.type.dtype}.cast<std::string>(),
        "; convert it first, or view one side as bytes");
}

void require_match(const operand& dst, const operand& src) {
  if (dst.plain_bytes() || src.plain_bytes()) return;
  require_same_dtype(dst, src);
  if (dst.type.shape == src.type.shape) return;
  raise(PyExc_ValueError, src.name, " has shape ", shown(to_tuple(src.type.shape)), " (",
        src.type.nbytes(), " bytes) but ", dst.name, " has ", shown(to_tuple(dst.type.shape)), " (",
        dst.type.nbytes(), " bytes); reshape or slice one to match");
}

}  // namespace bindings
