#include "api/python_call.hpp"

#include "interop/movable_memory.hpp"
#include "runtime/python.hpp"

#include <algorithm>

namespace bindings {

constexpr const char* allocator_module = "streamcopy._interop.torch_allocator";

python_call::python_call(py::handle stream, producers ordering)
    : may_join_capture_{omitted(stream)}, ordering_{ordering} {
  if (!omitted(stream)) stream_ = to_stream(stream);
}

python_call::~python_call() {
  if (!has_run_) static_cast<void>(held_.to_owner());
  if (held_.queued()) held_.let_go();  // The core kept nothing, as after bad input.
}

void python_call::offer(const operand& candidate) {
  if (stream_) return;
  if (candidate.ours != nullptr) stream_ = candidate.ours->home();
  if (candidate.producer) stream_ = python_stream::bare(*candidate.producer);
  asked_already_ = single_device() ? candidate.current_in : library_id::none;
}

void python_call::offer(py::handle anything) {
  if (stream_) return;
  try {
    offer(operand{anything, {"keep"}});
  } catch (const python_error&) {  // It need not be an array at all.
    ignore_exception();
  }
}

void python_call::offer(const python_stream& candidate) {
  if (!stream_) stream_ = candidate;
}

const python_stream& python_call::stream() {
  if (!stream_) stream_ = python_stream::bare(0);
  if (std::exchange(may_join_capture_, false)) {
    auto theirs = capturing_stream(asked_already_);
    const sc::stream_ref own = stream_->handle;
    if (theirs && (own == theirs->handle || own.is_legacy() ||
                   !without_gil([own] { return sc::is_capturing(own); }))) {
      stream_ = *std::move(theirs);
    }
  }
  return *stream_;
}

bool python_call::capturing() {
  if (!capturing_) capturing_ = look([](sc::stream_ref on) { return sc::is_capturing(on); });
  return *capturing_;
}

// A producer's event would invalidate a capture.
bool python_call::orders_producers() { return ordering_ == producers::waited_for && !capturing(); }

void python_call::add(operand& used, use how) {
  const sc::stream_ref chosen = stream().handle;
  if (used.ours != nullptr) {
    ours_.push_back(used.ours);
    return;
  }
  if (used.deferred()) used.finish(chosen, orders_producers(), how == use::read);
  if (how == use::write) used.require_writable();
  if (!used.on_device) check_watched_memory(used.data, 1);
  const std::size_t first = held_.size();
  held_.add(used.object);
  if (used.lease) held_.add(used.lease);
  if (how == use::read && !used.on_device) added_.push_back({&used, first, held_.size()});
  if (!used.producer) return;
  const auto own = sc::stream_ref::from_integer(*used.producer);
  if (ordering_ == producers::waited_for) wait_for(own, used.device);
  if (used.is_tensor && own != chosen) tell_allocator_of(used.object, used.lease);
}

void python_call::tell_allocator_of(py::handle tensor, py::handle storage) {
  if (!tells_allocator_) return;
  if (!tensors_elsewhere_) {
    tensors_elsewhere_ = py::list{};
    their_storages_ = py::list{};
  }
  py::reinterpret_borrow<py::list>(tensors_elsewhere_).append(tensor);
  py::reinterpret_borrow<py::list>(their_storages_).append(storage);
}

const python_stream& python_call::stream_for_allocator() {
  if (stream().owner || capturing()) return stream();
  if (!stand_in_) {
    const py::int_ device{single_device() ? 0 : look(sc::device_of)};
    stand_in_ = to_stream(invoke(imported(allocator_module, "stand_in"), device));
  }
  return *stand_in_;
}

py::object python_call::start_telling_allocator() {
  static py::handle start;
  const py::object tensors = std::exchange(tensors_elsewhere_, {});
  if (!tensors || !tells_allocator_ || capturing()) return {};
  if (!start) start = imported(allocator_module, "record_stream").release();
  const int device = single_device() ? 0 : look(sc::device_of);
  const python_stream& told = stream_for_allocator();
  return invoke(start, tensors, their_storages_, py::int_{told.handle.integer()}, told.owner,
                py::int_{device});
}

void python_call::finish_telling_allocator(py::handle started) {
  if (started) checked(or_park([&] { return PySequence_List(started.ptr()); }));
}

void python_call::wait_for(sc::stream_ref other, std::optional<int> device) {
  const auto known = [&](const sc::dependency& each) {
    return each.stream == other && each.device == device;
  };
  if ((other != stream().handle || !single_device()) && std::ranges::none_of(after_, known)) {
    after_.push_back({.stream = other, .device = device});
  }
}

void python_call::make_producers_wait() {
  if (after_.empty()) return;
  look([&](sc::stream_ref own) {
    const sc::dependency queued{.stream = own, .device = sc::device_of(own)};
    for (const auto& [earlier, other, device] : after_) {
      // While a blocking stream captures, the legacy stream may not be touched.
      if (!other || (other->is_legacy() && sc::is_capturing(*other, device))) continue;
      sc::order_after(*other, {&queued, 1}, device);
    }
  });
}

void python_call::keep(py::handle anything) {
  if (auto* ours = device_array::from(anything)) {
    kept_.push_back(ours->memory().id());
    return;
  }
  held_.add(anything);
  if (py::isinstance<py::array>(anything)) return;
  try {
    if (const type_traits traits{anything}; traits.storage()) {
      held_.add(invoke(traits.storage(), anything));
    } else if (PyObject_CheckBuffer(anything.ptr()) != 0) {
      held_.add(checked(or_park([&] { return PyMemoryView_FromObject(anything.ptr()); })));
    }
  } catch (const python_error&) {  // Device arrays refuse a buffer, and sparse ones a storage.
    ignore_exception();
  }
}

void python_call::record(const sc::transfer& result) {
  let_go_of_shared_objects();
  for (const auto& [what, first, last] : added_) {
    if (what->was_read) held_.remove(first, last);
  }
  if (result.immediate()) held_.let_go();
  captured_ = result.captured();
  if (!captured_) return;
  for (device_array* each : ours_) each->share_with_graph();
}

py::object python_call::make_result(sc::buffer filled, array_type type) {
  auto result = device_array::make(std::move(filled), std::move(type), stream());
  if (captured_) device_array::from(result)->share_with_graph();
  return result;
}

sc::read_mode to_read_mode(py::handle read) {
  if (!read) return sc::read_mode::automatic;
  return static_cast<sc::read_mode>(to_choice(read, {"auto", "now", "stream"}, {"read"}));
}

producers to_ordering(py::handle wait_producer) {
  const bool waits = !wait_producer || to_bool(wait_producer, {"wait_producer"});
  return waits ? producers::waited_for : producers::ignored;
}

}  // namespace bindings
