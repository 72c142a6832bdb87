#pragma once

#include "interop/streams.hpp"

#include <vector>

// What `streamcopy._libraries` knows of the array libraries that the program has imported.
namespace bindings {

/// A `_libraries.Traits`: how to read the objects of one type.
class type_traits {
 public:
  explicit type_traits(py::handle object);

  [[nodiscard]] py::handle way_in() const { return field(0); }
  [[nodiscard]] py::handle storage() const { return field(1); }
  [[nodiscard]] py::handle unwrap() const { return field(2); }
  [[nodiscard]] py::handle is_negated() const { return field(3); }
  [[nodiscard]] py::handle unnamed_stream() const { return field(4); }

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

/// Vouches for a handle for as long as a Python object gives it.
class object_keeper final : public sc::stream_keeper {
 public:
  explicit object_keeper(const python_stream& stream)
      : object{stream.keeper}, handle_{stream.handle} {}

  [[nodiscard]] state ask() const noexcept override;

  portable_reference object;

 private:
  sc::stream_ref handle_;
};

using keeper_ptr = std::shared_ptr<const sc::stream_keeper>;

/// What vouches for a handle, by the library that it belongs to. It is null for a stream that needs
/// no keeper, and missing for one that no library knows.
[[nodiscard]] std::optional<keeper_ptr> library_keeper(sc::stream_ref handle, int device);

}  // namespace bindings
