#include "module.hpp"

#include "device_array.hpp"
#include "transfers.hpp"

PYBIND11_MODULE(_core, module) {
  using namespace bindings;
  install_interpreter_hooks();
  bind_release(module);
  bind_streams(module);
  bind_transfers(module);
  bind_device_array(module);
  bind_copies(module);
  bind_batches(module);
  bind_mem_ops(module);
  bind_rmm(module);
  bind_system(module);
  bind_tools(module);
}
