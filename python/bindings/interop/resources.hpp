#pragma once

#include "runtime/python.hpp"

namespace bindings {

/// An `mr` argument: an RMM resource, or nothing for our own pools.
[[nodiscard]] std::shared_ptr<sc::memory_resource> to_resource(py::handle resource);

}  // namespace bindings
