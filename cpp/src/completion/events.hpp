#pragma once

#include "driver/streams.hpp"

#include <mutex>
#include <vector>

namespace streamcopy::detail {

/// One context's untimed events. They are reused and never destroyed, so a thread may query one
/// that another thread has just given back. None may be recorded in a capture.
class event_pool {
 public:
  [[nodiscard]] static event_pool& of(const stream_scope& stream);
  [[nodiscard]] static std::size_t total() noexcept;

  /// The pool's context must be current.
  [[nodiscard]] event_handle take();
  void give(event_handle event);
  void give_all(std::vector<event_handle>& events);

 private:
  std::mutex mutex_;
  std::vector<event_handle> spare_;
};

}  // namespace streamcopy::detail
