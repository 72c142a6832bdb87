#include "call.hpp"

namespace bindings {

call::call(py::handle stream, follow ordering) : ordering_{ordering} {
  if (!omitted(stream)) stream_ = to_stream(stream);
}

call::~call() {
  if (owner_.use_count() > 1) return;
  const py::error_scope saved;
  held_.clear();  // The core kept nothing, as after bad input.
}

void call::offer(const operand& candidate) {
  if (stream_) return;
  if (candidate.ours != nullptr) stream_ = candidate.ours->home();
  if (candidate.producer) stream_ = python_stream::bare(*candidate.producer);
}

void call::offer(py::handle anything) {
  if (stream_) return;
  try {
    offer(operand{anything, {"keep"}});
  } catch (const python_error&) {  // It need not be an array at all.
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw;
    PyErr_Clear();
  }
}

const python_stream& call::stream() {
  if (!stream_) stream_ = python_stream::bare(0);
  return *stream_;
}

bool call::orders_producers() {
  if (ordering_ != follow::producer) return false;
  // A producer's event would invalidate the capture.
  if (!capturing_) {
    capturing_ = without_gil([handle = stream().handle] { return sc::is_capturing(handle); });
  }
  return !*capturing_;
}

void call::add(operand& used, use how) {
  const python_stream& chosen = stream();
  if (used.deferred()) used.finish(chosen.handle, orders_producers());
  if (how == use::write) used.require_writable();
  held_.add(used.object);
  if (used.lease) held_.add(used.lease);
  has_exports_ = has_exports_ || (used.lease && !used.on_device);
  if (used.ours != nullptr) {
    used.ours->add_dependencies(chosen, ordering_, after_);
    if (how != use::watch) used_.emplace_back(used.ours, how == use::write);
  } else if (used.producer && ordering_ == follow::producer) {
    const auto producer = sc::stream_ref::from_integer(*used.producer);
    if (producer != chosen.handle || !single_device()) after_.add(producer, used.device);
  }
}

void call::keep(py::handle anything) {
  held_.add(anything);
  if (const auto* ours = device_array::from(anything)) {
    ours->add_dependencies(stream(), follow::allocation, after_);
  }
  if (PyObject_CheckBuffer(anything.ptr()) == 0 || py::isinstance<py::array>(anything)) return;
  PyObject* exported = or_park([&] { return PyMemoryView_FromObject(anything.ptr()); });
  if (exported == nullptr) {  // Device arrays have the slot but refuse.
    PyErr_Clear();
    return;
  }
  held_.add(checked(exported));
  has_exports_ = true;
}

void call::add_result(py::handle result, const device_memory& memory) {
  held_.add(result);
  if (!single_device()) after_.add(memory.allocated);
}

void call::record(const sc::transfer& result) {
  sweep_releases(device_array::harmless_to_destroy);
  if (result.immediate()) {
    held_.clear();
    return;
  }
  for (const auto& [array, writes] : used_) array->record_use(stream(), result, writes);
  if (has_exports_ && !result.captured()) clear_on_synchronize(stream(), held_);
}

sc::read_mode to_read_mode(py::handle read) {
  if (!read) return sc::read_mode::automatic;
  return static_cast<sc::read_mode>(to_choice(read, {"auto", "now", "stream"}, {"read"}));
}

}  // namespace bindings
