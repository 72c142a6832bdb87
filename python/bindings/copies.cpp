#include "call.hpp"
#include "fast_calls.hpp"
#include "module.hpp"

namespace bindings {
namespace {

/// Work for `call::run`.
auto copying(sc::view dst, sc::view src, sc::read_mode read) {
  return [dst = std::move(dst), src = std::move(src), read](
             sc::stream_ref stream, const sc::owner& held, std::span<const sc::dependency> after) {
    return sc::copy(dst, src, stream, {read, held, after});
  };
}

std::pair<sc::view, sc::view> add_pair(call& current, py::handle dst, py::handle src) {
  operand to{dst, {"dst"}};
  operand from{src, {"src"}};
  current.offer(to);
  current.offer(from);
  current.add(to, use::write);
  current.add(from, use::read);
  require_match(to, from);
  return {to.view(), from.view()};
}

operand add_source(call& current, py::handle src) {
  operand from{src, {"src"}};
  current.offer(from);
  current.add(from, use::read);
  return from;
}

py::object copy(py::handle dst, py::handle src, py::handle stream, py::handle read,
                py::handle wait_producer) {
  const auto mode = to_read_mode(read);
  const bool ordered = !wait_producer || to_bool(wait_producer, {"wait_producer"});
  call current{stream, ordered ? follow::producer : follow::allocation};
  auto [to, from] = add_pair(current, dst, src);
  return current.start(copying(std::move(to), std::move(from), mode));
}

py::object explain(py::handle dst, py::handle src, py::handle stream, py::handle read) {
  const auto mode = to_read_mode(read);
  call current{stream, follow::allocation};
  const auto views = add_pair(current, dst, src);
  const auto handle = current.stream().handle;
  return make_plan(
      without_gil([&] { return sc::explain(views.first, views.second, handle, mode); }));
}

py::object to_device(py::handle src, py::handle stream, py::handle read, py::handle resource) {
  const auto mode = to_read_mode(read);
  call current{stream, follow::producer};
  operand from = add_source(current, src);
  sc::view source = from.view();
  auto result =
      device_array::make(allocate(source.nbytes(), current.stream(), resource, from.device),
                         std::move(from.type), current.stream());
  device_array& made = *device_array::from(result);
  current.add_result(result, made.memory());
  sc::view target{made.address(), source.nbytes()};
  target.allocated_on = made.memory().known_device();
  made.record_first_value(current.run(copying(std::move(target), std::move(source), mode)));
  return result;
}

/// Fills new pageable memory, which `result` owns.
void download(call& current, py::handle result, void* data, const sc::view& source) {
  if (without_gil([handle = current.stream().handle] { return sc::is_capturing(handle); })) {
    raise(PyExc_ValueError, "to_host waits for the stream, which cannot be captured in a graph; ",
          "copy into a pinned_empty array instead");
  }
  current.keep(result);
  const auto done = current.run(copying({data, source.nbytes()}, source, sc::read_mode::automatic));
  if (!done.immediate()) without_gil([&] { done.wait(); });
}

py::object to_host(py::handle src, py::handle stream) {
  call current{stream, follow::producer};
  const operand from = add_source(current, src);
  py::array result{from.type.dtype, from.type.shape};
  download(current, result, result.mutable_data(), from.view());
  return result;
}

py::object to_bytes(py::handle src, py::handle stream) {
  call current{stream, follow::producer};
  const sc::view source = add_source(current, src).view();
  auto result =
      checked(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(source.nbytes())));
  download(current, result, PyBytes_AS_STRING(result.ptr()), source);
  return result;
}

py::object memcpy_async(py::handle dst, py::handle src, py::handle nbytes, py::handle stream) {
  auto* to = reinterpret_cast<void*>(to_unsigned(dst, {"dst_ptr"}));
  const auto* from = reinterpret_cast<const void*>(to_unsigned(src, {"src_ptr"}));
  const std::size_t count = to_unsigned(nbytes, {"nbytes"});
  const auto handle = to_stream(stream).handle;
  without_gil([&] { sc::checked_memcpy_async(to, from, count, handle); });
  return py::none{};
}

py::object keep_alive(py::handle stream, const py::args& objects) {
  ensure_started();
  call current{stream, follow::allocation};
  for (const py::handle each : objects) current.offer(each);
  for (const py::handle each : objects) current.keep(each);
  return current.start([](sc::stream_ref handle, const sc::owner& held, auto) {
    return sc::keep_alive(handle, held);
  });
}

py::object device_empty(py::handle shape, py::handle dtype, py::handle stream,
                        py::handle resource) {
  auto type = to_array_type(shape, dtype);
  const auto home = to_stream(stream);
  auto memory = allocate(type.nbytes(), home, resource);
  return device_array::make(std::move(memory), std::move(type), home);
}

py::object pinned_empty(py::handle shape, py::handle dtype) {
  using block = std::shared_ptr<std::byte>;
  const auto type = to_array_type(shape, dtype);
  auto memory = std::make_unique<block>(
      without_gil([nbytes = type.nbytes()] { return sc::allocate_pinned(nbytes); }));
  const py::capsule base{memory.get(), [](void* unused) { delete static_cast<block*>(unused); }};
  return py::array{type.dtype, type.shape, memory.release()->get(), base};
}

}  // namespace

void bind_copies(py::module_& module) {
  define<copy>(module, "copy(dst, src, stream=None, *, read='auto', wait_producer=True)",
               "Copy in any direction, holding both operands until the stream has passed.\n\n"
               "With read='auto', a pageable source is read before the call returns and a pinned\n"
               "one in stream order; 'now' and 'stream' force either. A pageable destination is\n"
               "complete on return. While the stream captures, the copy goes into the graph.");
  define<explain>(module, "explain(dst, src, stream=None, *, read='auto')",
                  "Say which route `copy` would take, and why. It queues nothing.");
  define<to_device>(module, "to_device(src, stream=None, *, read='auto', mr=None)",
                    "Copy into a new DeviceArray, usable on the stream at once. See `copy`.");
  define<to_host>(module, "to_host(src, stream=None)",
                  "Copy into a new NumPy array, complete on return. It cannot be captured.");
  define<to_bytes>(module, "to_bytes(src, stream=None)", "`to_host`, into bytes.");
  define<memcpy_async>(module, "memcpy_async(dst_ptr, src_ptr, nbytes, stream=None)",
                       "Apply the bare rule to two addresses. Nothing is staged or held.");
  define<device_empty>(module, "device_empty(shape, dtype='uint8', stream=None, *, mr=None)",
                       "Allocate a DeviceArray, from an RMM resource if `mr` is given.");
  define<pinned_empty>(module, "pinned_empty(shape, dtype='uint8')",
                       "Allocate a NumPy array in pinned memory.");
  module.def("keep_alive", keep_alive, py::arg("stream"),
             "Hold objects until the stream has passed everything queued so far.");
}

}  // namespace bindings
