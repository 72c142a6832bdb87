#include "device_array.hpp"
#include "native_type.hpp"

// What Python code and other libraries see of a `DeviceArray`.
namespace bindings {
namespace {

using array_class = native_type<device_array>;

std::uintptr_t address_of(const device_array& self) {
  return reinterpret_cast<std::uintptr_t>(self.address());
}

py::dict array_interface(device_array& self) {
  using namespace py::literals;
  const auto& [shape, dtype] = self.type();
  const auto stream = self.share_at_home();
  py::dict interface{"version"_a = 3,
                     "shape"_a = to_tuple(shape),
                     "typestr"_a = imported("streamcopy._dtypes", "typestr")(dtype),
                     "data"_a = py::make_tuple(address_of(self), false),
                     "strides"_a = py::none{},
                     "stream"_a = stream.integer()};
  if (dtype.has_fields()) interface["descr"] = dtype.attr("descr");
  return interface;
}

template <class Managed>
py::object export_tensor(py::handle object, dlpack::data_type dtype) {
  struct exported {
    Managed managed;
    extents shape;
    extents strides;
    sc::owner array;  // A consumer may call the deleter on any thread, with or without the GIL.
    device_array* self;
  };
  auto& self = array_class::self(object);
  const auto& shape = self.type().shape;
  auto* made = new exported{{}, shape, extents(shape.size(), 1), owner_of(object), &self};
  for (std::size_t i = shape.size(); i > 1; --i) {
    made->strides[i - 2] = made->strides[i - 1] * shape[i - 1];
  }
  made->managed.described = {.data = self.address(),
                             .device_type = dlpack::cuda,
                             .device = self.device(),
                             .ndim = static_cast<std::int32_t>(shape.size()),
                             .dtype = dtype,
                             .shape = made->shape.data(),
                             .strides = made->strides.data()};
  made->managed.context = made;
  made->managed.deleter = [](Managed* unused) {
    const std::unique_ptr<exported> whole{static_cast<exported*>(unused->context)};
    whole->self->note_letting_go();
  };
  if constexpr (std::is_same_v<Managed, dlpack::versioned_tensor>) made->managed.abi = {1, 1};
  return checked(dlpack::to_capsule(&made->managed));
}

py::tuple dlpack_device(py::handle object) {
  return py::make_tuple(static_cast<int>(dlpack::cuda), array_class::self(object).device());
}

py::object to_dlpack(py::handle object, py::handle stream, py::handle max_version,
                     py::handle device, py::handle copy) {
  auto& self = array_class::self(object);
  if (copy.ptr() == Py_True || (!device.is_none() && !dlpack_device(object).equal(device))) {
    raise(PyExc_BufferError, "a DeviceArray is exported only where it is, and never copied; use ",
          "to_host or to_device");
  }
  const auto code = invoke(imported("streamcopy._dtypes", "dlpack_code"), self.type().dtype);
  const dlpack::data_type dtype{code.cast<std::uint8_t>(),
                                static_cast<std::uint8_t>(8 * self.type().dtype.itemsize()), 1};
  if (stream.equal(py::int_{-1})) {
    self.mark_shared();
  } else {
    self.share_with(to_stream(stream));
  }
  const bool versioned = !max_version.is_none() && max_version[py::int_{0}].cast<int>() >= 1;
  return versioned ? export_tensor<dlpack::versioned_tensor>(object, dtype)
                   : export_tensor<dlpack::legacy_tensor>(object, dtype);
}

}  // namespace

void bind_device_array(py::module_& module) {
  array_class::create(module, "streamcopy.DeviceArray",
                      "Row-major device memory with a shape and a dtype. It is a buffer: hand it "
                      "to an array library to compute with it.");
  array_class::property(
      "ptr",
      [](device_array& self) {
        self.mark_shared();
        return address_of(self);
      },
      "The device address; 0 if it is empty.");
  array_class::property(
      "nbytes", [](const device_array& self) { return self.type().nbytes(); },
      "The size in bytes.");
  array_class::property(
      "shape", [](const device_array& self) { return to_tuple(self.type().shape); }, "A tuple.");
  array_class::property(
      "dtype", [](const device_array& self) { return self.type().dtype; }, "A NumPy dtype.");
  array_class::property("device", std::mem_fn(&device_array::device), "The device's number.");
  array_class::property("__cuda_array_interface__", array_interface, "Version 3.");
  array_class::method("__dlpack_device__", dlpack_device);
  array_class::method("__dlpack__", to_dlpack, py::kw_only{}, py::arg("stream") = py::none{},
                      py::arg("max_version") = py::none{}, py::arg("dl_device") = py::none{},
                      py::arg("copy") = py::none{});
  array_class::method("__array__", [](py::handle, const py::args&, const py::kwargs&) {
    raise(PyExc_TypeError, "a DeviceArray is in device memory; use streamcopy.to_host");
  });
  array_class::method("__repr__", [](py::handle object) {
    const auto& self = array_class::self(object);
    return py::str{"<streamcopy.DeviceArray {} {} on device {}>"}.format(
        to_tuple(self.type().shape), self.type().dtype, self.device());
  });
}

}  // namespace bindings
