#include "driver/context.hpp"

#include "driver/api.hpp"
#include "support/waiting.hpp"

#include <unistd.h>

#include <algorithm>
#include <thread>
#include <vector>

namespace streamcopy::detail {
namespace {

using namespace std::chrono_literals;

void drain(const driver_api& api, CUcontext context, clock::time_point deadline) {
  if (context != current_context() && !is_primary(context)) return;  // It may have been destroyed.
  const context_scope entered{context};
  if (touches_capture(CU_STREAM_PER_THREAD)) return;
  while (cu_if_usable() != nullptr && clock::now() < deadline &&
         api.StreamQuery.raw(CU_STREAM_PER_THREAD) == CUDA_ERROR_NOT_READY) {
    std::this_thread::sleep_for(100us);
  }
}

/// A `thread_local` is destroyed before the driver's own state for the thread.
struct used_contexts : immovable {
  std::vector<CUcontext> all;

  ~used_contexts() {
    if (thread_number() == getpid()) return;
    const auto deadline = clock::now() + 10s;
    for (CUcontext each : all) {
      destroy_relaxed([&] { drain(cu(), each, deadline); });
    }
  }
};

}  // namespace

void drain_at_thread_exit(CUcontext context) {
  auto* used = of_this_thread<used_contexts>();
  if (used != nullptr && std::ranges::count(used->all, context) == 0) used->all.push_back(context);
}

}  // namespace streamcopy::detail
