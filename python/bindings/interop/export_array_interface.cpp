#include "interop/exports.hpp"

namespace bindings {

// Some consumers ignore the `stream` entry, and none says which stream it will use. So every stream
// that one may use waits for the array, and is waited for.
py::dict array_interface(device_array& self) {
  using namespace py::literals;
  const auto legacy = python_stream::bare(0);
  const python_stream named = self.home().value_or(legacy);
  const bool usable = !named.handle.is_legacy() || !sc::is_capturing(named.handle, self.device());
  self.hand_over(named, !usable);
  self.expose(sc::exposure::unlikely);
  for (const auto& each : current_streams(self.device())) {
    if (each.handle != named.handle && !each.handle.is_legacy()) self.hand_over(each, true);
  }
  if (!named.handle.is_legacy()) self.hand_over(legacy, true);

  const auto& [shape, dtype] = self.type();
  py::dict interface{"version"_a = 3,
                     "shape"_a = to_tuple(shape),
                     "typestr"_a = imported("streamcopy._interop.dtypes", "typestr")(dtype),
                     "data"_a = py::make_tuple(self.address(), false),
                     "strides"_a = py::none{},
                     "stream"_a = named.handle.integer()};
  if (dtype.has_fields()) interface["descr"] = dtype.attr("descr");
  return interface;
}

}  // namespace bindings
