#include "lifetime/background.hpp"
#include "lifetime/guard.hpp"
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

bool transfer::wait_for(std::chrono::nanoseconds timeout) const {
  for (backoff waiting; !done(); waiting.pause()) {
    if (waiting.waited() >= timeout) return false;
  }
  if (lane_) lane_->throw_if_failed(ticket_);
  if (bad_index_ && *bad_index_ != 0) {
    throw std::out_of_range{message("the device index at position ", *bad_index_ - 1,
                                    " is out of range; rows with such an index were skipped")};
  }
  return true;
}

void transfer::wait() const { static_cast<void>(wait_for(std::chrono::nanoseconds::max())); }

void transfer::hold(owner extra) const {
  refuse_captured(*this);
  if (lane_) lane_->hold(ticket_, std::move(extra));
}

transfer keep_alive(stream_ref stream, owner held) {
  const stream_scope scope{stream};
  return guard{scope, std::move(held)}.commit();
}

bool keep_alive_unless_capturing(stream_ref stream, int device, owner held) {
  if (const context_scope current{context_of(stream, device)}; touches_capture(stream.get())) {
    return false;
  }
  const stream_scope scope{stream, device};
  const auto alone = private_lane(scope);  // Asking for the stream's id could lose a capture.
  CUevent event = alone->events().take();
  const CUresult code = cu().EventRecord.raw(event, stream.get());
  if (code != CUDA_SUCCESS || touches_capture(stream.get())) {
    alone->events().give(event);  // Querying a captured event would lose the capture too.
    if (code != CUDA_SUCCESS) fail(code, cu().EventRecord.name);
    return false;
  }
  holdings what{std::move(held), {}};
  alone->adopt(event, 0, what, true);
  return true;
}

}  // namespace streamcopy
