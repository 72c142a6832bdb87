#pragma once

#include "runtime/python.hpp"

// Registered memory that its owner can free while we hold the owner, as by `Tensor.resize_`. The
// next allocation may get its address, and must not be taken for pinned.
namespace bindings {

/// Until the result is dropped, `check` is called before any call uses memory in the range.
[[nodiscard]] py::object watch_memory(std::uintptr_t address, std::size_t nbytes, py::object check);

void check_watched_memory(const void* data, std::size_t nbytes);

}  // namespace bindings
