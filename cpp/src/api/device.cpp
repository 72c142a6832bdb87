#include <streamcopy/device.hpp>

#include "driver/devices.hpp"
#include "kernels/launch.hpp"
#include "memory/device_memory.hpp"
#include "memory/host_memory.hpp"
#include "staging/pool.hpp"
#include "staging/workers.hpp"
#include "sync/background.hpp"

#include <streamcopy/memory.hpp>

namespace streamcopy {

using namespace detail;

namespace {

void set_peer_access(int device, int peer, bool allowed) {
  if (!allowed && !can_access_peer(device, peer)) return;
  set_context_access(device, peer, allowed);
  set_memory_access(device, peer, allowed);
}

}  // namespace

std::string warm_up(std::optional<int> device) {
  const int chosen = device ? *device : current_device();
  const device_scope primary{chosen};
  const stream_call call{stream_ref::from_integer(per_thread_handle), chosen};
  start_background();
  start_workers();
  prepare_staging(chosen);
  for (const kernel_set each : {kernel_set::copy, kernel_set::add, kernel_set::codec}) {
    if (const char* refusal = load_kernels(call, each).why_not(load_when::needed)) return refusal;
  }
  return "";
}

void enable_peer_access(int device, int peer) { set_peer_access(device, peer, true); }

void disable_peer_access(int device, int peer) { set_peer_access(device, peer, false); }

statistics stats() {
  return {.pending = pending_count(),
          .staging_bytes = staging_bytes(),
          .staging_in_use = staging_bytes_in_use(),
          .pinned_bytes = pinned_bytes(),
          .device_in_use = device_bytes_in_use(),
          .events = context_state::events_created,
          .threads = workers_started()};
}

}  // namespace streamcopy
