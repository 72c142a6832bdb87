#include "api/module.hpp"
#include "api/python_call.hpp"
#include "interop/movable_memory.hpp"

namespace bindings {
namespace {

struct registration_object {
  sc::registration pinned;
  std::size_t nbytes{};
  bool closing{};
};

using registration_type = native_type<registration_object>;

py::object register_buffer(py::handle buffer) {
  operand given{buffer, {"buffer"}};
  if (given.deferred()) given.finish(sc::stream_ref::from_integer(0), false, false);
  if (given.on_device) raise(PyExc_ValueError, "buffer is in device memory; pass host memory");
  const sc::view memory = given.view();
  auto* first = static_cast<const std::byte*>(memory.data);
  std::size_t nbytes = memory.run_bytes;
  for (const auto& [extent, stride] : memory.dimensions) {
    const std::ptrdiff_t reach = static_cast<std::ptrdiff_t>(extent - 1) * stride;
    first += std::min<std::ptrdiff_t>(reach, 0);
    nbytes += static_cast<std::size_t>(std::abs(reach));
  }
  check_watched_memory(first, nbytes);
  const auto watch = invoke(imported("streamcopy._interop.registered_tensors", "watch"), buffer);
  held_objects held;
  held.add(watch);
  held.add(buffer);
  if (given.lease) held.add(given.lease);
  try {
    sc::owner kept = held.to_owner();
    auto pinned = without_gil([&] { return sc::registration{first, nbytes, std::move(kept)}; });
    return registration_type::make(registration_object{std::move(pinned), nbytes});
  } catch (const std::exception&) {
    let_go_of_queued_objects();
    throw;
  }
}

void close_registration(py::handle object) {
  auto& self = registration_type::self(object);
  if (self.closing) raise(PyExc_ValueError, "another thread is closing this registration");
  sc::registration pinned = std::move(self.pinned);
  self.closing = true;
  try {
    without_gil([&] { pinned.close(); });
  } catch (...) {
    self.pinned = std::move(pinned);
    self.closing = false;
    throw;
  }
  self.closing = false;
  let_go_of_queued_objects();  // Its own export, and those of the copies that it waited for.
}

}  // namespace

void bind_registrations(py::module_& module) {
  registration_type::create(module, "streamcopy.Registration",
                            "Host memory that is pinned in place. Dropping it waits for nothing.");
  registration_type::method("close", close_registration,
                            "Wait for the copies that use the memory, unpin it and let it go.\n\n"
                            "Raises ValueError, and stays open, while a graph uses it or a memory "
                            "wait is pending.");
  registration_type::method("__enter__", [](py::handle object) { return share(object); });
  registration_type::method("__exit__",
                            [](py::handle object, const py::args&) { close_registration(object); });
  registration_type::property(
      "closed",
      [](const registration_object& self) { return self.pinned.closed() && !self.closing; },
      "Whether `close` has succeeded, or its owner has freed the memory.");
  registration_type::property(
      "nbytes", [](const registration_object& self) { return self.nbytes; },
      "The size of the range, from the buffer's lowest byte to its highest.");
  module.def("watch_memory", watch_memory);
  module.def("unregister", [](std::uintptr_t address, std::size_t nbytes) {
    return without_gil([&] { return sc::unregister(reinterpret_cast<void*>(address), nbytes); });
  });
  define<register_buffer>(module, "register(buffer)",
                          "Pin host memory in place, and hold it, until the result is closed.");
}

}  // namespace bindings
