#pragma once

#include "interop/operand.hpp"

#include <deque>

// Who allocates a result: another library, an RMM resource, or NumPy with our memory.
namespace bindings {

/// An array to copy from, apart from the object that it was read from.
struct source_array {
  sc::view memory;
  array_type type;
  extents dense_strides;  ///< In bytes. Set if it fills one range, in another order than row-major.
  py::object kind;        ///< Its Python type.
  operand_name name;

  /// The operand must have been added to a call.
  explicit source_array(operand& read);

  /// Its bytes in the order of a result that keeps its layout, or is row-major.
  [[nodiscard]] sc::view bytes(bool keeps_layout) const;
};

/// A `_interop.Maker`: how one library makes arrays on one side. The default one stands for
/// DeviceArrays and NumPy arrays.
class maker {
 public:
  maker() = default;
  explicit maker(py::object fields);

  [[nodiscard]] bool keeps_layout() const noexcept { return keeps_layout_; }

  [[nodiscard]] bool same_library(const maker& other) const;

  /// Whether the library allocates. If not, `wrap` takes an array of ours.
  [[nodiscard]] bool allocates() const noexcept { return static_cast<bool>(empty_); }

  /// The stream in whose order it allocates.
  [[nodiscard]] python_stream home() const;

  /// The library's own name for the source's dtype. Raises `TypeError` if it has none.
  py::handle dtype_for(const source_array& source);

  /// A new array, and its address.
  [[nodiscard]] std::pair<py::object, void*> allocate(const source_array& source);

  [[nodiscard]] py::object wrap(py::object ours) const;

  /// Null if ours is the result.
  [[nodiscard]] py::handle wrapper() const noexcept { return wrap_; }

 private:
  [[nodiscard]] py::handle field(Py_ssize_t position) const;

  py::object fields_;
  py::handle empty_;
  py::handle wrap_;
  bool keeps_layout_{};
  py::object last_dtype_;
  py::object last_answer_;
};

/// What a `like` argument means for each type of source.
class maker_set {
 public:
  /// Raises for a bad `like`.
  maker_set(py::handle like, bool on_host);

  [[nodiscard]] maker& of(py::handle kind, int device = 0);

  /// Whether an array of that type is a result already, if it is on the right side.
  [[nodiscard]] bool accepts(py::handle kind) const;

 private:
  py::object choice_;
  std::deque<std::pair<py::object, maker>> known_;
};

/// For each source, the position of the first that is the same view of the same memory, and with
/// `makers` gets a result of the same library. A null or empty one is its own first.
[[nodiscard]] std::vector<std::size_t> first_of_ties(std::span<const source_array* const> sources,
                                                     maker_set* makers, int device);

/// An ordinary NumPy array, not initialised. A large one reuses the memory of earlier ones.
[[nodiscard]] py::array new_host_array(const array_type& type);

/// An `mr` argument: an RMM resource, or nothing for our own pools.
[[nodiscard]] std::shared_ptr<sc::memory_resource> to_resource(py::handle resource);

}  // namespace bindings
