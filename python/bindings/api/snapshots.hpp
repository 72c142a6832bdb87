#pragma once

#include "api/python_call.hpp"

// What the calls that take arrays' values to the host share.
namespace bindings {

inline void refuse_capture(python_call& current, std::optional<int> device, const char* what) {
  if (!current.look([&](sc::stream_ref on) { return sc::is_capturing(on, device); })) return;
  raise(PyExc_ValueError, what, ", which cannot be captured in a graph; copy into a pinned_empty ",
        "array instead");
}

/// Has a call follow all that may be writing its sources. Their device is current while the result
/// lives. `what` is for `refuse_capture`.
inline std::unique_ptr<sc::use_device> follow_sources(python_call& current,
                                                      std::span<const operand> all,
                                                      const char* what) {
  std::optional<int> device;
  bool producer_unknown = false;
  for (const operand& each : all) {
    if (!each.is_on_a_gpu()) continue;
    if (!device) device = each.device;
    producer_unknown = producer_unknown || !each.producer;
  }
  std::unique_ptr<sc::use_device> on_device;
  if (device && !single_device()) {
    on_device = without_gil([&] { return std::make_unique<sc::use_device>(*device); });
  }
  refuse_capture(current, device, what);
  if (producer_unknown) {
    for (const auto& each : current_streams(device)) current.wait_for(each.handle, device);
  }
  return on_device;
}

}  // namespace bindings
