#pragma once

#include "runtime/release.hpp"

namespace bindings {

/// A stream, and the object that keeps its handle valid.
struct python_stream {
  sc::stream_ref handle{sc::stream_ref::from_integer(0)};
  /// Null if the handle cannot be trusted after the call: a bare one may be destroyed, and the
  /// per-thread one means another stream on another thread.
  py::object owner;

  static python_stream bare(std::uintptr_t handle);
};

/// An object with `__cuda_stream__`, an integer handle, or nothing for the legacy default stream.
[[nodiscard]] python_stream to_stream(py::handle object);

/// Whether an owner still gives that handle: some libraries' streams can be closed.
[[nodiscard]] bool still_open(py::handle owner, sc::stream_ref handle);

[[nodiscard]] std::optional<int> to_device_number(py::handle device);

void bind_streams(py::module_& module);

}  // namespace bindings
