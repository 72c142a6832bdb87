#include "completion/guard.hpp"
#include "support/message.hpp"
#include "support/waiting.hpp"

namespace streamcopy {

using namespace detail;

namespace {

void refuse_captured(const transfer& point) {
  if (!point.captured()) return;
  refuse("this transfer was captured in a graph, so it has no completion; launch the graph and ",
         "wait for its stream");
}

}  // namespace

bool transfer::done() const {
  refuse_captured(*this);
  if (!lane_) return true;
  const relaxed_mode relaxed;
  return lane_->passed(ticket_);
}

std::exception_ptr transfer::error() const {
  refuse_captured(*this);
  try {
    if (lane_) require(lane_->outcome(ticket_));
  } catch (const std::exception&) {
    return std::current_exception();
  }
  return late_error_ ? late_error_->find() : nullptr;
}

bool transfer::wait_for(std::chrono::nanoseconds timeout) const {
  for (backoff waiting; !done(); waiting.pause()) {
    if (waiting.waited() >= timeout) return false;
  }
  if (const auto failure = error()) std::rethrow_exception(failure);
  return true;
}

void transfer::wait() const { static_cast<void>(wait_for(std::chrono::nanoseconds::max())); }

void transfer::on_completion(std::function<void(std::exception_ptr)> next) const {
  refuse_captured(*this);
  if (!lane_) {
    next(error());
    return;
  }
  static_cast<void>(driver());  // Throws in a forked child, where nothing would ever retire it.
  lane_->on_completion(ticket_, [self = *this, next = std::move(next)] { next(self.error()); });
  hurry_poller();
}

void transfer::hold(owner extra) const {
  refuse_captured(*this);
  if (lane_) lane_->hold(ticket_, std::move(extra));
}

transfer keep_alive(stream_ref stream, owner held) {
  const stream_scope scope{stream};
  return guard{scope, std::move(held)}.commit();
}

bool keep_alive_unless_capturing(stream_ref stream, int device, owner held) {
  if (is_capturing(stream, device)) return false;
  const stream_scope scope{stream, device};
  const auto alone = private_lane(scope);  // Asking for the stream's id could lose a capture.
  event_handle event = alone->events().take();
  const driver_result result = record_event(event, stream.get());
  if (!result.ok() || touches_capture(stream.get())) {
    alone->events().give(event);  // Querying a captured event would lose the capture too.
    require(result);
    return false;
  }
  holdings what{std::move(held), {}};
  alone->adopt(event, 0, what, true);
  return true;
}

void synchronize(stream_ref stream) {
  const stream_scope scope{stream};
  scope.refuse_capture("a wait for the stream");
  guard{scope, {}}.commit().wait();
}

}  // namespace streamcopy
