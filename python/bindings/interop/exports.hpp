#pragma once

#include "interop/device_array.hpp"

// The protocols by which other libraries take a `DeviceArray`.
namespace bindings {

[[nodiscard]] py::dict array_interface(device_array& self);

void bind_dlpack(py::handle array_class);

}  // namespace bindings
