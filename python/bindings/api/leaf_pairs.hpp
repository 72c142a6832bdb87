#pragma once

#include "api/python_call.hpp"
#include "interop/matching.hpp"

namespace bindings {

/// The arrays of two trees, from a `_tree.pairs.Pairs`. Making it adds them to the call, and raises
/// one error for all the keys, shapes and dtypes that differ.
class leaf_pairs {
 public:
  leaf_pairs(python_call& current, py::handle given, casting cast, use reads);

  /// The operands' names point into it.
  py::tuple fields;
  std::vector<operand> dsts;
  std::vector<operand> srcs;  ///< A destination may have none.
  /// One for each destination, and then the fields of records. Of tied destinations, all but one
  /// are empty.
  view_pairs views;
};

}  // namespace bindings
