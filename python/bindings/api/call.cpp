#include "api/call.hpp"

#include "runtime/startup.hpp"

#include <algorithm>

namespace bindings {
namespace {

/// A graph may be launched at any time, and usually on the array's home or the default stream.
void share_with_graph(device_array& array) {
  array.expose();
  array.hand_over(python_stream::bare(0), true);
}

}  // namespace

call::call(py::handle stream, follow ordering)
    : may_join_capture_{omitted(stream)}, ordering_{ordering} {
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
  asked_already_ = candidate.current_in;
}

void call::offer(py::handle anything) {
  if (stream_) return;
  try {
    offer(operand{anything, {"keep"}});
  } catch (const python_error&) {  // It need not be an array at all.
    ignore_exception();
  }
}

void call::offer(const python_stream& candidate) {
  if (!stream_) stream_ = candidate;
}

const python_stream& call::stream() {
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

bool call::capturing() {
  if (!capturing_) capturing_ = look([](sc::stream_ref on) { return sc::is_capturing(on); });
  return *capturing_;
}

// A producer's event would invalidate a capture.
bool call::orders_producers() { return ordering_ == follow::producers && !capturing(); }

void call::add(operand& used, use how) {
  const sc::stream_ref chosen = stream().handle;
  if (used.ours != nullptr) {
    ours_.push_back(used.ours);
    return;
  }
  if (used.deferred()) used.finish(chosen, orders_producers(), how == use::read);
  if (how == use::write) used.require_writable();
  const std::size_t first = held_.size();
  held_.add(used.object);
  if (used.lease) held_.add(used.lease);
  if (how == use::read && !used.on_device) added_.push_back({&used, first, held_.size()});
  if (used.producer && ordering_ == follow::producers) {
    wait_for(sc::stream_ref::from_integer(*used.producer), used.device);
  }
}

void call::wait_for(sc::stream_ref other, std::optional<int> device) {
  const auto known = [&](const sc::dependency& each) {
    return each.stream == other && each.device == device;
  };
  if ((other != stream().handle || !single_device()) && std::ranges::none_of(after_, known)) {
    after_.push_back({.stream = other, .device = device});
  }
}

void call::lead_those_it_followed() {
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

void call::keep(py::handle anything) {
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

void call::record(const sc::transfer& result) {
  sweep_releases();
  if (result.immediate()) {
    held_.clear();
    return;
  }
  bool holds_any = held_.size() > 0;
  for (const auto& [what, first, last] : added_) {
    if (!what->was_read) continue;
    held_.remove(first, last);
    holds_any = holds_any && last - first < held_.size();
  }
  captured_ = result.captured();
  if (captured_) {
    for (device_array* each : ours_) share_with_graph(*each);
  } else if (holds_any) {
    clear_on_synchronize(stream().handle, held_);
  }
}

py::object call::make_result(sc::buffer filled, array_type type) {
  auto result = device_array::make(std::move(filled), std::move(type), stream());
  if (captured_) share_with_graph(*device_array::from(result));
  return result;
}

sc::read_mode to_read_mode(py::handle read) {
  if (!read) return sc::read_mode::automatic;
  return static_cast<sc::read_mode>(to_choice(read, {"auto", "now", "stream"}, {"read"}));
}

follow to_ordering(py::handle wait_producer) {
  const bool waits = !wait_producer || to_bool(wait_producer, {"wait_producer"});
  return waits ? follow::producers : follow::nothing;
}

}  // namespace bindings
