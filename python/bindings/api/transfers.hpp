#pragma once

#include "runtime/release.hpp"

namespace bindings {

/// A `Transfer`. Once it has reported completion, `held` has been let go.
[[nodiscard]] py::object make_transfer(sc::transfer work, held_objects held);

[[nodiscard]] const sc::transfer& transfer_in(py::handle transfer);

[[nodiscard]] py::object make_plan(const sc::explanation& summary);
[[nodiscard]] py::object make_plan(const sc::add_plan& chosen);

}  // namespace bindings
