#pragma once

#include "driver/modules.hpp"
#include "driver/streams.hpp"

#include <array>
#include <atomic>
#include <map>
#include <mutex>

namespace streamcopy::detail {

/// What we keep for one context: spare events, and the loaded modules. It is never destroyed.
class context_state : immovable {
 public:
  [[nodiscard]] static context_state& of(context_handle context) {
    const std::uint64_t id = id_of(context);
    auto& all = immortal<std::pair<std::mutex, std::map<std::uint64_t, context_state>>>();
    const std::scoped_lock lock{all.first};
    return all.second[id];
  }

  /// The context must be current. Events are reused and never destroyed, so a thread may query one
  /// that another thread has just given back. None may be recorded in a capture.
  driver_result take_event(event_handle& taken) {
    if (const std::scoped_lock lock{mutex_}; !spare_.empty()) {
      taken = spare_.back();
      spare_.pop_back();
      return {};
    }
    const driver_result result = create_event(taken, event_kind::untimed);
    if (result.ok()) ++events_created;
    return result;
  }

  void give_event(event_handle unused) {
    const std::scoped_lock lock{mutex_};
    spare_.push_back(unused);
  }

  static inline std::atomic<std::size_t> events_created;

  /// By `kernel_set`. Null until loading has been tried.
  std::array<std::atomic<const loaded_module*>, 3> modules{};

 private:
  std::mutex mutex_;
  std::vector<event_handle> spare_;
};

}  // namespace streamcopy::detail
