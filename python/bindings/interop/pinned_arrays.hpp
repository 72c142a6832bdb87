#pragma once

#include "interop/dtypes.hpp"

namespace bindings {

[[nodiscard]] py::array new_pinned_array(const array_type& type);

/// The memory of the `new_pinned_array` that has this address, or null. It needs no GIL.
[[nodiscard]] sc::owner pinned_memory_at(const void* address);

}  // namespace bindings
