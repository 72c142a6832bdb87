#include "runtime/startup.hpp"

#include <pybind11/numpy.h>

namespace bindings {
namespace {

int device_count = 0;  // Zero before first use.

}  // namespace

void ensure_started() {
  if (device_count != 0) return;
  const int count = without_gil(sc::describe_driver).device_count;
  invoke(imported("streamcopy._startup", "start"));
  set_main_thread(invoke(imported("threading", "main_thread")).attr("ident").cast<unsigned long>());
  py::dtype::of<std::uint8_t>();  // Loads NumPy now, so that no static's initializer drops the GIL.
  device_count = count;
}

bool single_device() noexcept { return device_count == 1; }

}  // namespace bindings
