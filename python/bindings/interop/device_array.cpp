#include "interop/device_array.hpp"

#include "runtime/dropping.hpp"
#include "runtime/native_type.hpp"

namespace bindings {

device_array::device_array(sc::buffer memory, array_type type, python_stream home) noexcept
    : memory_{std::move(memory)}, type_{std::move(type)}, home_{std::move(home)} {}

device_array::~device_array() { drop(std::move(memory_)); }

py::object device_array::make(sc::buffer memory, array_type type, python_stream home) {
  return native_type<device_array>::make(std::move(memory), std::move(type), std::move(home));
}

device_array* device_array::from(py::handle object) noexcept {
  return native_type<device_array>::from(object);
}

std::optional<python_stream> device_array::home() const {
  if (!home_.keeper || !still_open(home_.keeper, home_.handle)) return {};
  return home_;
}

keeper_ptr device_array::keeper_for(const python_stream& stream) {
  const bool at_home = stream.handle == home_.handle && home_.keeper;
  if (at_home && home_keeper_) return home_keeper_;
  if (auto known = library_keeper(stream.handle, device())) return *std::move(known);
  if (!at_home) return stream.keeper ? std::make_shared<object_keeper>(stream) : nullptr;
  auto made = std::make_shared<object_keeper>(home_);
  if (!home_keeper_) home_keeper_ = std::move(made);  // Another thread may have been first.
  return home_keeper_;
}

void device_array::expose(sc::exposure use) {
  if (exposed_ == sc::exposure::likely || exposed_ == use || sc::forked_after_use()) return;
  memory_.expose(keeper_for(home_), use);
  if (exposed_ != sc::exposure::likely) exposed_ = use;
}

void device_array::hand_over(const python_stream& stream, bool guessed) {
  const sc::consumer taker{stream.handle, keeper_for(stream), guessed};
  without_gil([&] { memory_.hand_over(taker); });
}

bool device_array::can_be_in_a_cycle() const noexcept {
  return home_.keeper && PyObject_IS_GC(home_.keeper.ptr()) != 0;
}

int device_array::traverse(visitproc visit, void* arg) const {
  Py_VISIT(home_.keeper.ptr());
  // While a consumer has the buffer too, the keeper's reference is not ours alone.
  if (home_keeper_ && !finalized_ && memory_.unique()) Py_VISIT(home_keeper_->object.get().ptr());
  return 0;
}

// Once the collector has begun to clear objects, the home can no longer be asked for its handle.
void device_array::finalize() noexcept {
  finalized_ = true;
  if (!home_keeper_ || !memory_.unique()) return;
  const auto keeper = std::exchange(home_keeper_, nullptr);
  exposed_.reset();
  without_gil([&] { memory_.take_back(); });
  if (keeper.use_count() == 1) keeper->object.clear();
}

}  // namespace bindings
