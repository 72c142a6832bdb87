#pragma once

#include "interop/streams.hpp"

#include <vector>

// What `streamcopy._interop` knows of the array libraries that the program has imported.
namespace bindings {

/// A `_interop.Traits`: how to read the objects of one type.
class type_traits {
 public:
  explicit type_traits(py::handle object);

  [[nodiscard]] py::handle reader() const { return field(0); }
  [[nodiscard]] py::handle storage() const { return field(1); }
  [[nodiscard]] py::handle unwrap() const { return field(2); }
  [[nodiscard]] py::handle is_negated() const { return field(3); }
  [[nodiscard]] py::handle unnamed_stream() const { return field(4); }
  [[nodiscard]] py::handle watch() const { return field(5); }
  [[nodiscard]] py::handle stream_handle() const { return field(6); }
  [[nodiscard]] py::handle describe() const { return field(7); }

 private:
  /// Null for `None`.
  [[nodiscard]] py::handle field(Py_ssize_t position) const {
    PyObject* value = PyTuple_GET_ITEM(fields_.ptr(), position);
    return value != Py_None ? value : nullptr;
  }

  py::object fields_;
};

/// PyTorch's and CuPy's current streams. Without a device, on each one's current device.
[[nodiscard]] std::vector<python_stream> current_streams(std::optional<int> device);

enum class library_id : std::uint8_t { none, torch, cupy };

/// The first of those that is capturing. It may miss that of a library that the caller knows.
[[nodiscard]] std::optional<python_stream> capturing_stream(library_id known = {});

/// A stream argument, where `None` means `capturing_stream` or else the legacy one.
[[nodiscard]] python_stream to_stream_or_capture(py::handle object);

/// A handle is open for as long as a Python object gives it.
class python_stream_owner final : public sc::stream_owner {
 public:
  explicit python_stream_owner(const python_stream& stream)
      : object{stream.owner}, handle_{stream.handle} {}

  [[nodiscard]] state ask() const noexcept override;

  portable_reference object;

 private:
  sc::stream_ref handle_;
};

using stream_owner_ptr = std::shared_ptr<const sc::stream_owner>;

/// A handle's owner, by the library that it belongs to. It is null for a stream that needs
/// no owner, and missing for one that no library knows. `named_by_consumer` says that the calling
/// Python code has given it to `__dlpack__`.
[[nodiscard]] std::optional<stream_owner_ptr> owner_in_library(sc::stream_ref handle, int device,
                                                               bool named_by_consumer);

}  // namespace bindings
