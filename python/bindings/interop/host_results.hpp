#pragma once

#include "interop/dtypes.hpp"

namespace bindings {

/// An ordinary NumPy array, not initialised. A large one reuses the memory of earlier ones.
[[nodiscard]] py::array new_host_array(const array_type& type);

[[nodiscard]] py::array new_pinned_array(const array_type& type);

}  // namespace bindings
