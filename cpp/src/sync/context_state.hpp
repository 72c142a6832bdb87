#pragma once

#include "driver/modules.hpp"
#include "driver/streams.hpp"

#include <array>
#include <atomic>
#include <mutex>
#include <vector>

namespace streamcopy::detail {

/// What we keep for one context: spare events, and the loaded modules. It is never destroyed.
class context_state : immovable {
 public:
  [[nodiscard]] static context_state& of(context_handle context);
  [[nodiscard]] static std::size_t events_created() noexcept;

  /// The context must be current. Events are reused and never destroyed, so a thread may query one
  /// that another thread has just given back. None may be recorded in a capture.
  driver_result take_event(event_handle& taken);
  void give_event(event_handle unused);

  /// By `kernel_set`. Null until loading has been tried.
  std::array<std::atomic<const loaded_module*>, 2> modules{};

 private:
  std::mutex mutex_;
  std::vector<event_handle> spare_;
};

}  // namespace streamcopy::detail
