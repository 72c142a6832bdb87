#include "interop/libraries.hpp"

#include <unordered_set>

namespace bindings {
namespace {

/// The function is looked up once.
py::handle helper(py::handle& cached, const char* name) {
  if (!cached) cached = imported("streamcopy._libraries", name).release();
  return cached;
}

bool captures(sc::stream_ref stream) {
  return without_gil([stream] { return sc::is_capturing(stream); });
}

bool any_has_current_streams() {
  static const std::array names{interned("torch"), interned("cupy")};
  return std::ranges::any_of(names, [](py::handle name) {
    return PyDict_GetItem(PyImport_GetModuleDict(), name.ptr()) != nullptr;
  });
}

}  // namespace

type_traits::type_traits(py::handle object) {
  static const py::handle known = PyDict_New();
  static py::handle traits_of;
  const py::handle type = py::type::handle_of(object);
  fields_ = share(PyDict_GetItem(known.ptr(), type.ptr()));
  if (fields_) return;
  fields_ = invoke(helper(traits_of, "traits_of"), type);
  if (PyDict_Size(known.ptr()) >= 64) PyDict_Clear(known.ptr());
  known[type] = fields_;
}

std::vector<python_stream> current_streams(std::optional<int> device) {
  static py::handle ask;
  std::vector<python_stream> found;
  if (!any_has_current_streams()) return found;
  const auto pairs = invoke(helper(ask, "current_streams"), py::int_{device.value_or(-1)});
  for (const py::handle each : pairs) {
    const py::handle keeper = PyTuple_GET_ITEM(each.ptr(), 1);
    auto& added = found.emplace_back(
        python_stream::bare(to_unsigned(PyTuple_GET_ITEM(each.ptr(), 0), {"stream"})));
    if (!added.handle.is_default() && !keeper.is_none()) added.keeper = share(keeper);
  }
  return found;
}

std::optional<python_stream> capturing_stream() {
  for (auto& each : current_streams({})) {
    if (!each.handle.is_legacy() && captures(each.handle)) return std::move(each);
  }
  return {};
}

python_stream to_stream_or_capture(py::handle object) {
  auto found = omitted(object) ? capturing_stream() : std::nullopt;
  return found ? *std::move(found) : to_stream(object);
}

sc::stream_keeper::state object_keeper::ask() const noexcept {
  if (!on_python_thread()) return state::unknown_on_this_thread;
  const gil_acquire held;
  const py::error_scope saved;
  try {
    return object.get() && still_open(object.get(), handle_) ? state::open : state::closed;
  } catch (...) {  // A destructor cannot pass on a Ctrl-C, so it is raised again afterwards.
    if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0) PyErr_SetInterrupt();
    PyErr_Clear();
    return state::unknown_on_this_thread;
  }
}

std::optional<keeper_ptr> library_keeper(sc::stream_ref handle, int device) {
  static auto* const lasting = new std::unordered_set<sc::stream_handle>;
  static py::handle ask;
  if (lasting->contains(handle.get())) return sc::stream_keeper::lasting();
  if (handle.is_default() || sc::is_own_stream(handle)) return keeper_ptr{};
  auto answer = invoke(helper(ask, "keeper_of"), py::int_{handle.integer()}, py::int_{device});
  if (answer.is_none()) return {};
  if (answer.ptr() != Py_True) {
    return std::make_shared<object_keeper>(python_stream{handle, std::move(answer)});
  }
  lasting->insert(handle.get());
  return sc::stream_keeper::lasting();
}

}  // namespace bindings
