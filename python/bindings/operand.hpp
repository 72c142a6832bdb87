#pragma once

#include "dtypes.hpp"

#include <optional>

namespace bindings {

class device_array;

/// A Python object's memory.
struct operand {
  py::handle object;
  label name;
  void* data{};
  array_type type{};
  extents strides{};  ///< In bytes. Empty for row-major.
  bool read_only{};
  bool on_device{};
  py::object lease{};  ///< A memoryview, array or capsule that keeps the memory where it is.
  std::optional<int> device{};
  std::optional<std::uintptr_t> producer{};  ///< The stream that its library reports.
  device_array* ours{};

  /// Reads the object by the fastest protocol that it has.
  operand(py::handle given, label given_name);

  /// Whether it still needs `finish`, since DLPack must be told the stream.
  [[nodiscard]] bool deferred() const noexcept { return !type.dtype; }

  /// `ordered` asks the producer to make `stream` wait for the data.
  void finish(sc::stream_ref stream, bool ordered);

  void require_writable() const;
  [[nodiscard]] bool plain_bytes() const;
  [[nodiscard]] sc::view view() const;

 private:
  bool read_bytes();
  void read_numpy(const py::array& array);
  void read_exchange(const dlpack::exchange_api& api, bool owns_its_memory);
  void read_capsule(py::object capsule);
  void read_tensor(const dlpack::tensor& tensor);
  void read_interface(py::handle interface);
  /// `attributes` gives the address, shape, dtype and strides; `current_stream` has a `ptr`.
  void read_attributes(py::handle attributes, py::handle current_stream);
  void read_strides(py::handle steps);
  void set_strides(const std::int64_t* given, std::int64_t scale);
};

/// Throws unless the two have one dtype and shape, or one is plain bytes. The core compares sizes.
void require_match(const operand& dst, const operand& src);

void require_same_dtype(const operand& dst, const operand& src);

}  // namespace bindings
