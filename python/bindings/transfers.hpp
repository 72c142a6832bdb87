#pragma once

#include "release.hpp"

namespace bindings {

/// A `Transfer`. Once it has reported completion, `held` has been let go.
[[nodiscard]] py::object make_transfer(sc::transfer point, bundle held);

[[nodiscard]] py::object make_plan(const sc::plan& summary);

void bind_transfers(py::module_& module);

}  // namespace bindings
