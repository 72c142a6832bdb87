#include "api/watched_operands.hpp"

namespace bindings {

void watched_operands::watch::require(const void* address_now, std::size_t nbytes_now) const {
  if (address_now == data && nbytes_now == nbytes) return;
  raise(PyExc_ValueError, "the memory of ", name, " has moved or been resized since it was ",
        "prepared: it was ", nbytes, " bytes at ", data, " and is ", nbytes_now, " at ",
        address_now, "; prepare the copy again");
}

bool watched_operands::is_new(py::handle allocation) {
  if (!allocations_.insert(allocation.ptr()).second) return false;
  held_.append(allocation);
  return true;
}

void watched_operands::watch_array(py::handle array, const std::string& name) {
  auto root = py::reinterpret_borrow<py::array>(array);
  while (root.base() && py::isinstance<py::array>(root.base())) root = root.base();
  if (!root.owndata() || !is_new(root)) return;
  arrays_.push_back({root, name, root.data(), static_cast<std::size_t>(root.nbytes())});
}

void watched_operands::add(const operand& used) {
  watch seen{used.object, message(used.name), used.data, used.type.nbytes()};
  if (used.ours != nullptr) {
    if (ours_.empty()) to_read_again_.push_back(seen);  // For its stream.
    ours_.append(used.object);
    return;
  }
  held_.append(used.object);
  if (used.lease) held_.append(used.lease);
  if (py::isinstance<py::array>(used.object)) {
    watch_array(used.object, seen.name);
    return;
  }
  library_id library = used.current_in;
  if (const type_traits traits{used.object}; traits.watch()) {
    const py::tuple parts = invoke(traits.watch(), used.object, py::str{seen.name});
    const auto [storage, data_ptr, view] = std::array<py::object, 3>{parts[0], parts[1], parts[2]};
    if (is_new(storage)) {
      held_.append(data_ptr);
      if (used.on_device) tensors_.append(py::make_tuple(view, storage));
      storages_.push_back({storage, seen.name, PyLong_AsVoidPtr(invoke(data_ptr).ptr()),
                           py::len(storage), data_ptr});
    }
    held_.append(view);
    seen.object = view;
    library = library_id::torch;
  }
  // An export keeps host memory where it is.
  if (!used.on_device && !used.place_unknown) return;
  // One operand is enough to learn its library's current stream on a device.
  const std::pair current{library, used.device};
  if (library != library_id::none) {
    if (std::ranges::find(current_streams_, current) != current_streams_.end()) return;
    current_streams_.push_back(current);
  }
  to_read_again_.push_back(seen);
}

watched_operands::read_again watched_operands::offer_to(python_call& current) const {
  // First, since a tensor whose storage is gone cannot be read.
  for (const watch& each : storages_) {
    each.require(PyLong_AsVoidPtr(invoke(each.data_ptr).ptr()), py::len(each.object));
  }
  read_again operands;
  operands.reserve(to_read_again_.size());
  for (const watch& each : to_read_again_)
    current.offer(operands.emplace_back(each.object, operand_name{each.name.c_str()}));
  return operands;
}

/// The allocator keeps a stream until the memory is freed, after which no run is possible.
void watched_operands::tell_allocator(python_call& current, std::uintptr_t own_stream) const {
  if (current.stream().handle == sc::stream_ref::from_integer(own_stream)) return;
  const python_stream& chosen = current.stream_for_allocator();
  if (std::ranges::find(told_, chosen.handle) != told_.end() || current.capturing()) return;
  for (const py::handle each : tensors_) {
    current.tell_allocator_of(PyTuple_GET_ITEM(each.ptr(), 0), PyTuple_GET_ITEM(each.ptr(), 1));
  }
  current.tell_allocator();
  told_.push_back(chosen.handle);
}

void watched_operands::add_to(python_call& current, read_again& operands) const {
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const bool was_tensor = std::exchange(operands[i].is_tensor, false);  // All are told at once.
    current.add(operands[i], use::watch);
    if (const auto own = operands[i].producer; was_tensor && own) tell_allocator(current, *own);
    to_read_again_[i].require(operands[i].data, operands[i].type.nbytes());
  }
  for (const watch& each : arrays_) {
    const auto array = py::reinterpret_borrow<py::array>(each.object);
    each.require(array.data(), static_cast<std::size_t>(array.nbytes()));
  }
  current.hold(held_);
}

void watched_operands::share_with_graph() const {
  for (const py::handle each : ours_) device_array::from(each)->share_with_graph();
}

int watched_operands::traverse(visitproc visit, void* arg) const {
  Py_VISIT(held_.ptr());
  Py_VISIT(ours_.ptr());
  Py_VISIT(tensors_.ptr());
  return 0;
}

}  // namespace bindings
