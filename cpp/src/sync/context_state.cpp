#include "sync/context_state.hpp"

#include <map>

namespace streamcopy::detail {
namespace {

std::atomic<std::size_t> event_count{0};

}  // namespace

context_state& context_state::of(context_handle context) {
  const std::uint64_t id = id_of(context);
  auto& [mutex, by_id] = immortal<std::pair<std::mutex, std::map<std::uint64_t, context_state>>>();
  const std::scoped_lock lock{mutex};
  return by_id[id];
}

std::size_t context_state::events_created() noexcept { return event_count; }

driver_result context_state::take_event(event_handle& taken) {
  if (const std::scoped_lock lock{mutex_}; !spare_.empty()) {
    taken = spare_.back();
    spare_.pop_back();
    return {};
  }
  const driver_result result = create_event(taken, event_kind::untimed);
  if (result.ok()) ++event_count;
  return result;
}

void context_state::give_event(event_handle unused) {
  const std::scoped_lock lock{mutex_};
  spare_.push_back(unused);
}

}  // namespace streamcopy::detail
