#include "driver/context.hpp"
#include "lifetime/guard.hpp"

namespace streamcopy {

using namespace detail;

stream::stream(std::optional<int> device) : device_{device ? *device : current_device()} {
  const device_scope scope{device_};
  cu().StreamCreate(&handle_, unsigned{CU_STREAM_NON_BLOCKING});
}

stream::~stream() {
  destroy_relaxed([&](const driver_api& api) { api.StreamDestroy(handle_); });
}

relaxed_capture::relaxed_capture() : mode_{std::make_unique<relaxed_mode>()} {}

relaxed_capture::~relaxed_capture() = default;

void synchronize(stream_ref stream) {
  const stream_scope scope{stream};
  scope.refuse_capture("a wait for the stream");
  guard{scope, {}}.commit().wait();
}

bool is_capturing(stream_ref stream) {
  const context_scope current{context_of(stream)};
  return touches_capture(stream.get());
}

int device_of(stream_ref stream) {
  const context_scope current{context_of(stream)};
  CUdevice device = 0;
  cu().CtxGetDevice(&device);
  return device;
}

}  // namespace streamcopy
