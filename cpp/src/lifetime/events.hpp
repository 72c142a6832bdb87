#pragma once

#include "driver/context.hpp"

#include <mutex>
#include <vector>

namespace streamcopy::detail {

/// One context's untimed events. They are reused and never destroyed, so a thread may query one
/// that another thread has just given back.
class event_pool {
 public:
  [[nodiscard]] static event_pool& of(const stream_scope& stream);
  [[nodiscard]] static std::size_t total() noexcept;

  /// The pool's context must be current.
  [[nodiscard]] CUevent take();
  void give(CUevent event);
  void give_all(std::vector<CUevent>& events);

 private:
  std::mutex mutex_;
  std::vector<CUevent> spare_;
};

/// An event outside the pool: one that is timed, or that a capture may record.
class event : immovable {
 public:
  explicit event(unsigned flags = CU_EVENT_DISABLE_TIMING) { cu().EventCreate(&handle_, flags); }
  ~event() {
    if (const auto* api = cu_if_usable()) api->EventDestroy.raw(handle_);
  }
  [[nodiscard]] CUevent get() const noexcept { return handle_; }

 private:
  CUevent handle_{};
};

}  // namespace streamcopy::detail
