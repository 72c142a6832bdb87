#pragma once

#include "driver/driver.hpp"
#include "support/basics.hpp"

#include <streamcopy/plan.hpp>
#include <streamcopy/stream.hpp>

#include <cstdint>
#include <optional>

namespace streamcopy::detail {

/// Throws if there is no such device.
void check_device(int device);

/// A device's primary context, retained for the life of the process.
[[nodiscard]] CUcontext primary_context(int device);

/// Whether `primary_context` has returned this one.
[[nodiscard]] bool is_primary(CUcontext context) noexcept;

[[nodiscard]] int device_attribute(int device, int attribute);

/// Puts the thread in relaxed capture mode, in which our calls cannot invalidate a capture.
class relaxed_mode : immovable {
 public:
  explicit relaxed_mode(const driver_api& api = cu());
  ~relaxed_mode();

 private:
  const driver_api& api_;
  CUstreamCaptureMode other_{CU_STREAM_CAPTURE_MODE_RELAXED};
};

/// For destructors: runs `destroy(api)` in relaxed mode, unless the process is exiting or forked.
template <class Destroy>
void destroy_relaxed(Destroy destroy) noexcept {
  const auto* api = cu_if_usable();
  for (int tries = 0; api != nullptr && tries < 2; ++tries) {
    try {
      const relaxed_mode relaxed{*api};
      destroy(*api);
      return;
    } catch (const std::exception&) {
      continue;
    }
  }
}

/// Makes a context current, and puts the thread's own back afterwards.
class context_scope : immovable {
 public:
  explicit context_scope(CUcontext wanted);
  ~context_scope();

 private:
  const driver_api& api_;
  bool pushed_{};
};

/// A device's primary context in relaxed mode, for work that has no stream.
struct device_scope {
  explicit device_scope(int device) : context{primary_context(device)} {}

  relaxed_mode relaxed;
  context_scope context;
};

/// The context that a stream runs in. A default stream means the one of `device` if given, else of
/// the thread's context, else of device 0.
[[nodiscard]] CUcontext context_of(stream_ref stream, std::optional<int> device = {});

/// One call's hold on a stream: its context is current, and its facts are known.
class stream_scope : immovable {
 public:
  explicit stream_scope(stream_ref stream, std::optional<int> device = {});

  [[nodiscard]] CUstream handle() const noexcept { return stream_.get(); }
  [[nodiscard]] CUcontext context() const noexcept { return context_; }
  [[nodiscard]] bool capturing() const noexcept { return capturing_; }
  [[nodiscard]] stream_facts facts() const noexcept { return {stream_.is_legacy(), capturing_}; }
  [[nodiscard]] int device() const;
  /// Unlike a handle, never reused. Asking a capturing stream for it would lose the capture.
  [[nodiscard]] std::uint64_t id() const;
  /// Unlike the context's handle, never reused.
  [[nodiscard]] std::uint64_t context_id() const;
  [[nodiscard]] bool idle() const;

  /// Throws if the stream captures, naming what was tried.
  void refuse_capture(const char* what) const;

 private:
  stream_ref stream_;
  relaxed_mode relaxed_;
  CUcontext context_;
  context_scope current_;
  bool capturing_;
};

/// Whether the stream captures; its context must be current. Throws for the legacy stream while a
/// blocking stream captures, since any use of it would invalidate that capture.
[[nodiscard]] bool query_capture(CUstream stream);

/// The same, but answers true where `query_capture` throws for a capture's sake.
[[nodiscard]] bool touches_capture(CUstream stream);

}  // namespace streamcopy::detail
