#pragma once

#include "api/batches.hpp"

namespace bindings {

/// One side of a call on rows: an array, or a list that stands for their stack, and its index.
class row_side {
 public:
  row_side(py::handle array, const char* name, py::handle index, const char* index_name,
           bool takes_lists);

  void offer_to(call& current) const;

  /// Throws unless the layers have one shape and dtype, and at least one axis.
  void add_to(call& current, use how);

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

 private:
  [[nodiscard]] array_type type_after(std::size_t axis) const;
  void add_index(call& current);

  const char* name_;
  bool stacked_;
  py::tuple objects_;
  std::vector<operand> layers_;
  extents shape_;
  std::vector<sc::view> views_;
  py::object index_object_;
  std::optional<operand> index_;
  std::optional<sc::row_index> core_index_;
};

}  // namespace bindings
