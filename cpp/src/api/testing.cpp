#include <streamcopy/testing.hpp>

#include "api/mem_ops.hpp"
#include "driver/graphs.hpp"
#include "support/message.hpp"
#include "sync/stream_call.hpp"

#include <streamcopy/memory.hpp>

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

namespace streamcopy::testing {

using namespace detail;

struct stall::state : immovable {
  std::shared_ptr<std::uint32_t> flag{
      std::reinterpret_pointer_cast<std::uint32_t>(allocate_pinned(4))};
  std::mutex mutex;
  std::condition_variable woken;
  bool released{};
  bool timed_out{};
  std::thread watchdog;  // Native, so that it fires even if a blocked call holds Python's lock.

  explicit state(std::chrono::nanoseconds timeout) {
    std::atomic_ref{* flag} = 0;
    watchdog = std::thread{[this, timeout] {
      std::unique_lock lock{mutex};
      timed_out = !woken.wait_for(lock, timeout, [&] { return released; });
      std::atomic_ref{* flag} = 1;
    }};
  }
  ~state() { release(); }

  void release() noexcept {
    if (!watchdog.joinable()) return;
    {
      const std::scoped_lock lock{mutex};
      released = true;
    }
    host_fence();  // What the caller wrote during the stall comes first.
    std::atomic_ref{* flag} = 1;
    woken.notify_one();
    watchdog.join();
  }
};

stall::stall(stream_ref stream, std::chrono::nanoseconds timeout) {
  stream_call{stream}.refuse_capture("a stall");
  state_ = std::make_unique<state>(timeout);
  const std::array<mem_op, 1> wait{wait_value{state_->flag.get(), 1}};
  queue_mem_ops(wait, stream, state_->flag, {}, ended_by::watchdog);
}

stall::~stall() {
  // A forked child has no watchdog to join.
  [[maybe_unused]] const state* abandoned = forked_after_use() ? state_.release() : nullptr;
}

bool stall::release() noexcept {
  if (forked_after_use()) return true;
  state_->release();
  return !state_->timed_out;
}

graph::graph(stream_ref stream, capture_mode mode) : stream_{stream} {
  if (stream.is_legacy()) refuse("the legacy default stream cannot be captured; make a Stream");
  begin_capture(stream, mode);
  capturing_ = true;
}

graph::~graph() { close(); }

void graph::finish() {
  if (!std::exchange(capturing_, false)) refuse("this capture has already ended");
  executable_ = end_capture(stream_);
}

void graph::launch(stream_ref stream) const {
  if (executable_ == nullptr)
    refuse(capturing_ ? "the capture has not ended" : "the graph is closed");
  const relaxed_mode relaxed;
  launch_graph(executable_, stream_call{stream}.handle());
}

void graph::close() noexcept {
  if (std::exchange(capturing_, false)) abandon_capture(stream_);
  if (executable_ != nullptr) destroy_graph(std::exchange(executable_, nullptr));
}

}  // namespace streamcopy::testing
