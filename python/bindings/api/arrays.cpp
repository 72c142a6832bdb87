#include "api/module.hpp"
#include "interop/device_array.hpp"
#include "interop/makers.hpp"
#include "interop/pinned_arrays.hpp"

#include <numeric>

namespace bindings {
namespace {

using array_class = native_type<device_array>;

py::object device_empty(py::handle shape, py::handle dtype, py::handle stream,
                        py::handle resource) {
  auto type = to_array_type(shape, dtype);
  auto home = to_stream_or_capture(stream);
  const sc::allocation_options options{to_resource(resource)};
  auto memory =
      without_gil([&, nbytes = type.nbytes()] { return sc::buffer{nbytes, home.handle, options}; });
  return device_array::make(std::move(memory), std::move(type), std::move(home));
}

py::object pinned_empty(py::handle shape, py::handle dtype, py::handle like) {
  const array_type type = to_array_type(shape, dtype);
  watch_pytorch_copies();
  if (omitted(like)) return new_pinned_array(type);
  const auto wrap = invoke(imported("streamcopy._interop.like", "wrapper_for_pinned"), like,
                           py::type::of(type.dtype), type.dtype);
  return invoke(wrap, new_pinned_array(type));
}

void bind_device_array(py::module_& module) {
  array_class::create(module, "streamcopy.DeviceArray",
                      "Row-major device memory with a shape and a dtype. It is a buffer: hand it "
                      "to an array library to compute with it.");
  array_class::property(
      "ptr",
      [](device_array& self) {
        self.expose();
        return self.address();
      },
      "The device address; 0 if it is empty.");
  array_class::property(
      "nbytes", [](const device_array& self) { return self.type().nbytes(); },
      "The size in bytes.");
  array_class::property(
      "shape", [](const device_array& self) { return to_tuple(self.type().shape); }, "A tuple.");
  array_class::property(
      "ndim", [](const device_array& self) { return self.type().shape.size(); },
      "The number of axes.");
  array_class::property(
      "size",
      [](const device_array& self) {
        const auto& shape = self.type().shape;
        return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
      },
      "The number of elements.");
  array_class::method("__len__", [](py::handle object) {
    const auto& shape = array_class::self(object).type().shape;
    if (shape.empty()) raise(PyExc_TypeError, "a 0-d DeviceArray has no len(); use size");
    return shape[0];
  });
  array_class::method("__bool__", [](py::handle) { return true; });  // Even with a len() of zero.
  array_class::method("__reduce__", [](py::handle object) {
    return py::make_tuple(imported("streamcopy", "to_device"),
                          py::make_tuple(invoke(imported("streamcopy", "to_host"), object)));
  });
  array_class::property(
      "dtype", [](const device_array& self) { return self.type().dtype; }, "A NumPy dtype.");
  array_class::property("device", std::mem_fn(&device_array::device), "The device's number.");
  array_class::property("__cuda_array_interface__", array_interface, "Version 3.");
  bind_dlpack(array_class::type());
  // Through the array interface, JAX would use the memory without holding it.
  array_class::method("__jax_array__", [](py::handle object) {
    return invoke(imported("jax.numpy", "from_dlpack"), object);
  });
  array_class::method("__array__", [](py::handle, const py::args&, const py::kwargs&) {
    raise(PyExc_TypeError, "a DeviceArray is in device memory; use streamcopy.to_host");
  });
  array_class::method("__repr__", [](py::handle object) {
    const auto& self = array_class::self(object);
    return py::str{"<streamcopy.DeviceArray {} {} on device {}>"}.format(
        to_tuple(self.type().shape), self.type().dtype, self.device());
  });
}

}  // namespace

void bind_arrays(py::module_& module) {
  bind_device_array(module);
  define<device_empty>(module, "device_empty(shape, dtype='uint8', stream=None, *, mr=None)",
                       "Allocate a DeviceArray, from an RMM resource if `mr` is given.");
  define<pinned_empty>(module, "pinned_empty(shape, dtype='uint8', *, like=None)",
                       "Allocate a NumPy array in pinned memory, or with like='torch' a tensor.");
}

}  // namespace bindings
