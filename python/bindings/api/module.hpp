#pragma once

#include "runtime/fast_calls.hpp"
#include "runtime/native_type.hpp"

namespace bindings {

void bind_transfers(py::module_& module);
void bind_arrays(py::module_& module);
void bind_copies(py::module_& module);
void bind_batches(py::module_& module);
void bind_uploads(py::module_& module);
void bind_downloads(py::module_& module);
void bind_trees(py::module_& module);
void bind_stashes(py::module_& module);
void bind_offload(py::module_& module);
void bind_fast_copies(py::module_& module);
void bind_pointers(py::module_& module);
void bind_rows(py::module_& module);
void bind_prepared(py::module_& module);
void bind_mem_ops(py::module_& module);
void bind_registrations(py::module_& module);
void bind_rmm(py::module_& module);
void bind_system(py::module_& module);
void bind_tools(py::module_& module);

/// If PyTorch is loaded, its own copies hold the pinned arrays that they use from now on.
void watch_pytorch_copies();

}  // namespace bindings
