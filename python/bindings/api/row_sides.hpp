#pragma once

#include "api/batches.hpp"

namespace bindings {

/// A `dst_index` or `src_index`, which may have been left out.
class index_argument : immovable {
 public:
  index_argument(py::handle given, const char* name);

  void offer_to(python_call& current) const;

  /// Sets `for_core`. Throws unless it is one axis of integers.
  void add_to(python_call& current);

  std::optional<sc::row_index> for_core;

 private:
  bool read_short_list(py::handle given);

  inline_vector<std::int64_t, 64> listed_;
  py::object object_;
  std::optional<operand> operand_;
};

/// One side of a call on rows: an array, or a list that stands for their stack, and its index.
class row_side {
 public:
  row_side(py::handle array, const char* name, py::handle index, const char* index_name,
           bool takes_lists);

  void offer_to(python_call& current) const;

  /// Throws unless the layers have one shape and dtype, and at least one axis.
  void add_to(python_call& current, use how);

  /// Turns a caller's `axis` into a position. Throws if either side lacks it.
  [[nodiscard]] std::size_t to_axis(py::handle given, const row_side& src) const;

  /// Whether it is one array whose rows are contiguous.
  [[nodiscard]] bool has_plain_rows() const;
  [[nodiscard]] bool stacked() const noexcept { return stacked_; }

  /// Throws unless it has plain rows.
  [[nodiscard]] sc::rows rows();

  /// It lives as long as this.
  [[nodiscard]] sc::layered_rows layers();

  /// The bytes after `axis`, which both sides must agree on.
  std::size_t match(const row_side& src, std::size_t axis) const;

  [[nodiscard]] const operand& first() const { return layers_.front(); }
  [[nodiscard]] std::span<const operand> operands() const { return layers_; }

  /// The bytes of a plain row that a write may touch. Empty if that is all of them.
  [[nodiscard]] std::vector<sc::row_part> parts_of_row(std::size_t row_bytes) const;

 private:
  [[nodiscard]] array_type type_after(std::size_t axis) const;

  const char* name_;
  bool stacked_;
  py::tuple objects_;
  std::vector<operand> layers_;
  extents shape_;
  std::vector<sc::view> views_;
  index_argument index_;
};

/// Calls `use(dst, src, extent, read, parts)` with the core's form of two sides that have been
/// added to a call: plain rows and their bytes, or layers and their axis.
template <class Use>
py::object with_core_rows(row_side& dst, row_side& src, py::handle given_axis, Use use) {
  const std::size_t axis = dst.to_axis(given_axis, src);
  const std::size_t row_bytes = dst.match(src, axis);
  if (axis == 0 && dst.has_plain_rows() && src.has_plain_rows()) {
    return use(dst.rows(), src.rows(), row_bytes, sc::read_mode::automatic,
               dst.parts_of_row(row_bytes));
  }
  // A list of rows is read during the call, as one of numbers is.
  const auto read = axis == 0 && src.stacked() ? sc::read_mode::now : sc::read_mode::automatic;
  return use(dst.layers(), src.layers(), axis, read, written_parts(dst.first()));
}

}  // namespace bindings
