#include "driver/wait_gate.hpp"
#include "lifetime/background.hpp"
#include "lifetime/events.hpp"
#include "memory/pools.hpp"
#include "staging/pool.hpp"
#include "staging/workers.hpp"
#include "support/message.hpp"
#include "support/waiting.hpp"

#include <streamcopy/error.hpp>
#include <streamcopy/memory.hpp>

#include <thread>

namespace streamcopy {
namespace detail {

using namespace std::chrono_literals;

std::size_t free_unused(arena& slabs, const std::function<CUresult(std::byte*)>& free_slab) {
  std::size_t freed = 0;
  for (const auto& [base, nbytes] : slabs.remove_unused()) {
    if (free_slab(base) == CUDA_SUCCESS) {
      freed += nbytes;
    } else {
      slabs.add(base, nbytes, 0);
    }
  }
  return freed;
}

std::byte* allocate_or_reclaim(std::size_t nbytes, const char* kind,
                               const std::function<std::byte*()>& allocate) {
  if (nbytes < std::size_t{1} << 56) {
    if (std::byte* data = allocate()) return data;
    // What the caller has just dropped may still be on its way through the background threads.
    const relaxed_mode relaxed;
    for (auto pause = 1ms; pause < 100ms; pause *= 2) {
      collect_all();
      std::this_thread::sleep_for(pause);
      if (std::byte* data = allocate()) return data;
    }
    if (std::byte* data = trim() ? allocate() : nullptr) return data;
  }
  throw out_of_memory{message("cannot allocate ", nbytes, " bytes of ", kind,
                              " memory; drop arrays that are no longer needed, or ask for less")};
}

}  // namespace detail

using namespace detail;

bool trim() {
  const relaxed_mode relaxed;
  collect_all();
  const blocking_permit permit;
  if (!permit) return false;
  trim_staging();
  unpin_unused(pinned_cache());
  trim_device_memory();
  return true;
}

statistics stats() {
  return {.pending = pending_count(),
          .staging_bytes = staging_slabs().capacity_bytes(),
          .staging_in_use = staging_slabs().taken_bytes(),
          .pinned_bytes = pinned_cache().capacity_bytes(),
          .device_in_use = device_bytes_in_use(),
          .events = event_pool::total(),
          .threads = workers_started()};
}

}  // namespace streamcopy
