#include "api/module.hpp"
#include "interop/streams.hpp"

PYBIND11_MODULE(_core, module) {
  using namespace bindings;
  install_interpreter_hooks();
  bind_streams(module);
  bind_transfers(module);
  bind_arrays(module);
  bind_copies(module);
  bind_batches(module);
  bind_uploads(module);
  bind_downloads(module);
  bind_trees(module);
  bind_stashes(module);
  bind_offload(module);
  bind_fast_copies(module);
  bind_pointers(module);
  bind_rows(module);
  bind_prepared(module);
  bind_mem_ops(module);
  bind_registrations(module);
  bind_rmm(module);
  bind_system(module);
  bind_tools(module);
}
