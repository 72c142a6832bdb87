#pragma once

#include "runtime/release.hpp"

namespace bindings {

/// A `Transfer`. Once it has reported completion, `held` has been let go.
[[nodiscard]] py::object make_transfer(sc::transfer point, bundle held);

[[nodiscard]] const sc::transfer& point_of(py::handle transfer);

[[nodiscard]] py::object make_plan(const sc::plan& summary);
[[nodiscard]] py::object make_plan(const sc::add_plan& chosen);

}  // namespace bindings
