#include "interop/operand.hpp"

namespace bindings {
namespace {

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

void read_tensor(operand& into, const dlpack::tensor& tensor) {
  const std::int32_t kind = tensor.device_type;
  into.on_device = kind == dlpack::cuda || kind == dlpack::cuda_managed;
  if (!into.on_device && kind != dlpack::cpu && kind != dlpack::cuda_host) {
    raise(PyExc_TypeError, into.name, " is on DLPack device type ", kind,
          "; move it to the host or to a CUDA device");
  }
  if (kind == dlpack::cuda) into.device = tensor.device;
  into.data =
      reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset);
  into.type = {{tensor.shape, tensor.shape + tensor.ndim}, to_dtype(tensor.dtype, into.name)};
  into.set_strides(tensor.strides, into.type.dtype.itemsize());
}

[[noreturn]] void refuse_export(operand_name name) {
  const py::error_already_set cause;
  const std::string_view why{cause.what()};
  raise(PyExc_TypeError, name, " is no dense array in memory (", why.substr(0, why.find('\n')),
        ')');
}

/// A tensor with no memory has an offset from null for an address. The heap can be as low.
bool may_have_no_memory(const operand& read) {
  static const py::handle data_ptr = interned("data_ptr");
  if (reinterpret_cast<std::uintptr_t>(read.data) >> 32 != 0) return false;
  try {
    return PyObject_IsTrue(invoke(py::getattr(read.lease, data_ptr)).ptr()) == 0;
  } catch (const python_error&) {
    ignore_exception();
    return true;
  }
}

/// Whether a tensor's memory may hold other values than its own, or not exist. The full check is a
/// call into Python.
bool suspect(const operand& read, py::handle tensor, py::handle is_negated) {
  return read.type.dtype.kind() == 'c' || may_have_no_memory(read) ||
         invoke(is_negated, tensor).ptr() == Py_True;
}

}  // namespace

void read_capsule(operand& into, py::object capsule) {
  using versioned = dlpack::versioned_tensor;
  const dlpack::tensor* tensor = nullptr;
  if (const auto* newer = inside<versioned>(capsule); newer != nullptr && newer->abi.major == 1) {
    tensor = &newer->described;
    into.read_only = (newer->flags & (versioned::read_only | versioned::is_copy)) != 0;
  } else if (const auto* older = inside<dlpack::legacy_tensor>(capsule)) {
    tensor = &older->described;
  } else {
    raise(PyExc_TypeError, into.name, ".__dlpack__() gave ", shown(capsule),
          ", no DLPack 1 capsule");
  }
  read_tensor(into, *tensor);
  into.lease = std::move(capsule);
}

bool read_by_dlpack_functions(operand& into, const type_traits& traits) {
  const auto* api = exchange_api_in(traits.reader());
  if (api == nullptr) return false;
  const py::object tensor = traits.unwrap()
                                ? invoke(traits.unwrap(), into.object, py::str{message(into.name)})
                                : share(into.object);
  dlpack::tensor described{};
  if (traits.storage() && api->describe_tensor != nullptr) {
    if (or_park([&] { return api->describe_tensor(tensor.ptr(), &described); }) != 0) {
      refuse_export(into.name);
    }
    read_tensor(into, described);
  } else {
    dlpack::versioned_tensor* managed = nullptr;
    if (or_park([&] { return api->export_tensor(tensor.ptr(), &managed); }) != 0) {
      refuse_export(into.name);
    }
    read_capsule(into, checked(dlpack::to_capsule(managed)));
    described = managed->described;
  }
  if (traits.storage()) into.lease = invoke(traits.storage(), tensor);
  if (traits.is_negated() && suspect(into, tensor, traits.is_negated())) {
    invoke(imported("streamcopy._interop.torch", "check_memory"), tensor,
           py::str{message(into.name)});
  }
  if (into.on_device) {
    void* stream = nullptr;
    if (api->current_stream(dlpack::cuda, described.device, &stream) != 0) throw python_error{};
    into.producer = reinterpret_cast<std::uintptr_t>(stream);
    if (traits.storage()) into.current_in = library_id::torch;
  }
  return true;
}

}  // namespace bindings
