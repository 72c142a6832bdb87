#include "device_array.hpp"

#include "native_type.hpp"

#include <algorithm>

namespace bindings {
namespace {

device_memory from_resource(std::size_t nbytes, const python_stream& stream, py::handle resource) {
  const auto [device, capturing] = without_gil(
      [&] { return std::pair{sc::device_of(stream.handle), sc::is_capturing(stream.handle)}; });
  const sc::relaxed_capture relaxed;
  const auto block =
      invoke(imported("streamcopy._rmm_memory", "Block"), resource, py::int_{nbytes},
             py::int_{device}, py::int_{stream.handle.integer()}, py::bool_{capturing});
  device_memory memory{owner_of(block),
                       reinterpret_cast<std::byte*>(block.attr("ptr").cast<std::uintptr_t>()),
                       device};
  if (!capturing) {
    memory.allocated = without_gil([&] { return sc::keep_alive(stream.handle, memory.keeper); });
  }
  return memory;
}

}  // namespace

device_memory allocate(std::size_t nbytes, const python_stream& stream, py::handle resource,
                       std::optional<int> device) {
  if (!omitted(resource)) return from_resource(nbytes, stream, resource);
  auto block = single_device() ? sc::try_allocate_device(nbytes, 0) : sc::device_block{};
  if (!block.data) {
    block = without_gil([&] { return sc::allocate_device(nbytes, stream.handle, device); });
  }
  std::byte* address = block.data.get();
  return {std::move(block.data), address, block.device, std::move(block.ready), true};
}

void dependencies::add(const sc::transfer& earlier) {
  if (earlier.immediate()) return;
  const auto recent = all().last(std::min<std::size_t>(list_.size(), 4));
  if (std::ranges::find(recent, earlier, &sc::dependency::earlier) != recent.end()) return;
  list_.push_back({.earlier = earlier});
}

void dependencies::add(sc::stream_ref producer, std::optional<int> device) {
  if (std::ranges::find(streams_, std::pair{producer, device}) != streams_.end()) return;
  streams_.emplace_back(producer, device);
  list_.push_back({.stream = producer, .device = device});
}

device_array::device_array(device_memory memory, array_type type, python_stream home) noexcept
    : memory_{std::move(memory)}, type_{std::move(type)}, home_{std::move(home)} {}

device_array::~device_array() {
  if (!memory_.keeper || sc::forked_after_use()) return;
  const auto& stand_in = let_go_on_main_ ? main_program_thread() : sharer_;
  if (sharer_ && home_.keeper) outlast_stream(memory_.keeper, home_.keeper, device(), stand_in);
  if (shared_on_legacy_) outlast_stream(memory_.keeper, py::none{}, device(), stand_in);
  // Only the last reference frees, and only freeing to the pool calls the driver.
  if (memory_.keeper.use_count() == 1 && !memory_.allocated.immediate()) {
    without_gil([&] { memory_.keeper.reset(); });
  }
}

py::object device_array::make(device_memory memory, array_type type, python_stream home) {
  return native_type<device_array>::make(std::move(memory), std::move(type), std::move(home));
}

device_array* device_array::from(py::handle object) noexcept {
  return native_type<device_array>::from(object);
}

bool device_array::harmless_to_destroy(py::handle object) noexcept {
  const device_array* self = from(object);
  const auto survives = [](py::handle part) { return !part || part.ref_count() > 1; };
  return self != nullptr && !native_type<device_array>::watched(object) && !self->sharer_ &&
         self->memory_.allocated.immediate() && survives(self->home_.keeper) &&
         survives(self->type_.dtype);
}

std::optional<python_stream> device_array::home() const {
  // Asked afresh, because some libraries' streams can be closed.
  return home_.keeper ? std::optional{to_stream(home_.keeper)} : std::nullopt;
}

bool device_array::is_home(const python_stream& stream) const noexcept {
  return home_.keeper && stream.handle == home_.handle &&
         (stream.handle.is_legacy() ? single_device() : stream.keeper.is(home_.keeper));
}

void device_array::add_dependencies(const python_stream& user, follow what,
                                    dependencies& after) const {
  if (what == follow::producer) after.add(foreign_write_);
  if (what == follow::producer && shared_on_legacy_) {
    after.add(sc::stream_ref::from_integer(0), device());
  }
  if (is_home(user)) return;
  after.add(memory_.allocated);
  if (what != follow::allocation) after.add(first_value_);
  if (what != follow::producer) return;
  after.add(home_use_);
  if (const auto own = sharer_ ? home() : std::nullopt) after.add(own->handle, device());
}

void device_array::record_use(const python_stream& user, const sc::transfer& point, bool writes) {
  if (point.captured()) {
    mark_shared();  // A graph may be launched at any time.
  } else if (writes && !is_home(user)) {
    foreign_write_ = point;
  } else if (user.handle == home_.handle) {
    home_use_ = point;
  }
}

void device_array::record_first_value(const sc::transfer& point) {
  if (point.captured()) {
    mark_shared();
  } else {
    first_value_ = point;
  }
}

void device_array::share_with(const python_stream& consumer) {
  dependencies after;
  add_dependencies(consumer, follow::producer, after);
  mark_shared();
  if (consumer.handle.is_legacy() && !home_.handle.is_legacy()) shared_on_legacy_ = true;
  without_gil([&, device = device()] { sc::order_after(consumer.handle, after.all(), device); });
}

sc::stream_ref device_array::share_at_home() {
  if (!home_.keeper) {  // The handle that it was made on may be gone, so another stands in.
    auto stand_in = new_stream(device());
    share_with(stand_in);
    if (!home_.keeper) home_ = std::move(stand_in);
  }
  const auto own = to_stream(home_.keeper);
  share_with(own);
  return own.handle;
}

}  // namespace bindings
