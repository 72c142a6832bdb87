#include "completion/events.hpp"

#include <atomic>
#include <map>

namespace streamcopy::detail {
namespace {

std::atomic<std::size_t> created{0};

struct pools {
  std::mutex mutex;
  std::map<std::uint64_t, event_pool> by_context;
};

}  // namespace

event_pool& event_pool::of(const stream_scope& stream) {
  const std::uint64_t id = stream.context_id();
  auto& all = immortal<pools>();
  const std::scoped_lock lock{all.mutex};
  return all.by_context[id];
}

std::size_t event_pool::total() noexcept { return created; }

event_handle event_pool::take() {
  event_handle event = nullptr;
  if (const std::scoped_lock lock{mutex_}; !spare_.empty()) {
    event = spare_.back();
    spare_.pop_back();
    return event;
  }
  event = create_event(event_kind::untimed);
  ++created;
  return event;
}

void event_pool::give(event_handle event) {
  const std::scoped_lock lock{mutex_};
  spare_.push_back(event);
}

void event_pool::give_all(std::vector<event_handle>& events) {
  const std::scoped_lock lock{mutex_};
  spare_.insert(spare_.end(), events.begin(), events.end());
  events.clear();
}

}  // namespace streamcopy::detail
