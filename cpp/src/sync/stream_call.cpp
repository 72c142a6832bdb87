#include "sync/stream_call.hpp"

#include "driver/streams.hpp"
#include "support/message.hpp"
#include "sync/background.hpp"

#include <algorithm>
#include <array>

namespace streamcopy::detail {
namespace {

/// The streams that this thread has used lately, which spares the driver and the table's lock.
struct recent_streams : immovable {
  struct entry {
    stream_handle handle{};
    context_handle context{};
    std::uint64_t id{};
    timeline_ptr timeline;
  };

  std::array<entry, 8> entries;
  std::size_t added{};

  entry* find(stream_handle handle, context_handle context) noexcept {
    for (entry& each : entries) {
      if (each.handle == handle && each.context == context) return &each;
    }
    return nullptr;
  }
};

// Runs on a driver thread, which may not call CUDA.
void release_graph_holdings(void* boxed) noexcept {
  const std::unique_ptr<owner> held{static_cast<owner*>(boxed)};
  release_later({held.get(), 1});
}

}  // namespace

captured_event::captured_event(stream_handle on) : capture{capture_id_of(on)}, stream{on} {
  require(record_event(recorded.get(), stream));
}

stream_call::stream_call(stream_ref stream, std::optional<int> device) : stream_{stream} {
  identify(device);
  if (capturing()) relaxed_.emplace();
  if (capturing()) capture_.emplace();
  registered.for_graph = capturing();
}

void stream_call::identify(std::optional<int> device) {
  auto* recent = of_this_thread<recent_streams>();
  context_ = current_context();
  const auto* known = recent != nullptr ? recent->find(handle(), context_) : nullptr;
  if (known != nullptr && stream_.is_default() && device && device != known->timeline->device) {
    known = nullptr;
  }
  // Handles are reused, and ids are not. Asking a capturing stream for its id loses the capture.
  if (known != nullptr && !query_capture(handle())) {
    const auto& owned = known->timeline->owned;
    if ((owned && !owned->expired()) || id_of(handle()) == known->id) {
      timeline_ = known->timeline;
      device_ = timeline_->device;
      return;
    }
  }
  context_ = context_of(stream_, device);
  entered_.emplace(context_);
  if (query_capture(handle())) {
    device_ = current_device();
    return;
  }
  const std::uint64_t id = id_of(handle());
  auto* place = recent != nullptr ? recent->find(handle(), context_) : nullptr;
  timeline_ =
      place != nullptr && place->id == id ? place->timeline : timeline_of(stream_, id, context_);
  device_ = timeline_->device;
  if (recent == nullptr) return;
  if (place == nullptr) place = &recent->entries[recent->added++ % recent->entries.size()];
  *place = {handle(), context_, id, timeline_};
}

context_state& stream_call::context() const {
  return timeline_ ? timeline_->context : context_state::of(context_);
}

void stream_call::refuse_capture(const char* what) const {
  if (capturing())
    refuse(what, " cannot be captured in a graph; do it after the capture has ended");
}

void stream_call::wait_for_other_stream(const fence& earlier) {
  const auto same = std::ranges::find(fences_awaited_, earlier.on, &fence::on);
  if (same != fences_awaited_.end() && same->at >= earlier.at) return;
  earlier.on->order(handle(), earlier.at);
  timeline_->inherit_waits(*earlier.on, earlier.at);
  (same != fences_awaited_.end() ? *same : fences_awaited_.emplace_back()) = earlier;
}

void stream_call::wait_for(const captured_event& earlier) {
  if (capturing() && earlier.stream != handle() && earlier.capture == capture_id_of(handle())) {
    require(wait_for_event(handle(), earlier.recorded.get()));
  }
}

void stream_call::wait_for(const dependency& earlier) {
  wait_for(transfer_access::fence_of(earlier.earlier));
  if (earlier.stream) wait_for(*earlier.stream, earlier.device);
}

void stream_call::wait_for(stream_ref producer, std::optional<int> device) {
  if (producer.is_legacy() ? capturing() : producer == stream_ && !producer.is_default()) return;
  const bool same_context = producer.is_legacy() && device.value_or(device_) == device_;
  const std::pair theirs{producer.get(), same_context ? context_ : context_of(producer, device)};
  if (theirs == std::pair{handle(), context_} ||
      std::ranges::find(streams_awaited_, theirs) != streams_awaited_.end()) {
    return;
  }
  streams_awaited_.push_back(theirs);

  std::optional<context_scope> entered;
  if (theirs.second != context_) entered.emplace(theirs.second);
  if (touches_capture(producer.get()) != capturing()) return;
  if (capturing()) {
    if (capture_id_of(producer.get()) != capture_id_of(handle())) return;
    const captured_event now{producer.get()};
    entered.reset();
    wait_for(now);
  } else {  // Beside other work, asking whether it is idle takes three times as long as this.
    const fence now = stream_call{producer, device}.record();
    entered.reset();
    wait_for(now);
  }
}

fence stream_call::record() {
  if (capturing()) return {};
  const auto [slot, result] = timeline_->record(handle(), attached_, false);
  require(result);
  timeline_->keep_up(slot);
  return {timeline_, slot};
}

void stream_call::begin(call_terms& terms, const buffer_uses& uses) {
  for (const dependency& each : terms.after) wait_for(each);
  uses.for_each([&](buffer_state& buffer, access how) { buffer.order(*this, how, terms.depth); });
  hold(std::move(terms.held));
  if (!capturing()) return;
  // Before anything is captured, since a graph could be launched without it if this failed.
  start_background();
  graph_ = std::make_shared<holdings>();
  uses.for_each([&](buffer_state& buffer, access) { hold(buffer.memory); });
  for (const auto& each : scratch_) hold(each);
  retain_in_graph(handle(), new owner{graph_}, release_graph_holdings);
}

transfer stream_call::end(const buffer_uses& uses, bool drained) {
  // Last, so that whoever sees a registration unused also sees the operands let go.
  for (owner& each : registered.tokens) hold(std::move(each));
  (graph_ ? *graph_ : attached_).owners = std::move(held_);
  if (capturing()) {
    graph_.reset();
    std::shared_ptr<captured_event> now;
    uses.for_each([&](buffer_state& buffer, access how) {
      buffer.add(now ? now : now = std::make_shared<captured_event>(handle()), how);
    });
    return transfer_access::captured();
  }
  if (drained) {
    count_pending();
    release_later(attached_.owners, 1);
    return {};
  }
  const auto [slot, result] = timeline_->record(handle(), attached_, true);
  fence now{timeline_, slot};
  uses.for_each([&](buffer_state& buffer, access how) { buffer.add(now, how); });
  for (const auto& each : scratch_) each->add(now);
  require(result);
  timeline_->keep_up(slot);
  return transfer_access::at(std::move(now));
}

void stream_call::end_after_error(const buffer_uses& uses) noexcept {
  try {
    end(uses, false);
  } catch (...) {  // The first error is the one to report, and the slot keeps the operands safe.
    return;
  }
}

}  // namespace streamcopy::detail
