#pragma once

#include "interop/operand.hpp"

// What lies between the fields of a record may be another view's fields, so it is never written.
namespace bindings {

/// The bytes of one element that a write may touch. Empty if that is all of them.
[[nodiscard]] std::vector<sc::row_part> written_parts(const operand& dst);

/// Lists of views for a batch.
struct view_pairs {
  std::vector<sc::view> dsts;
  std::vector<sc::view> srcs;

  /// Adds a pair of views for each of `parts`. The operands must match.
  void add_parts(operand& dst, operand& src, std::span<const sc::row_part> parts);
};

}  // namespace bindings
