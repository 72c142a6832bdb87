#include "driver/mem_ops.hpp"
#include "driver/pointers.hpp"
#include "driver/wait_gate.hpp"
#include "sync/stream_call.hpp"

#include <streamcopy/memory.hpp>
#include <streamcopy/testing.hpp>

#include <future>

namespace streamcopy {

using namespace detail;

namespace {

/// Who ends a memory wait.
enum class ended_by : std::uint8_t {
  program,   ///< Perhaps by a later call on another stream, so none may be made to wait for it.
  watchdog,  ///< At the latest. It is like any slow work.
};

const word* target_of(const mem_op& op) {
  return std::visit(
      [](const auto& each) -> const word* {
        if constexpr (requires { each.target; }) return &each.target;
        return nullptr;
      },
      op);
}

transfer queue_mem_ops(std::span<const mem_op> ops, stream_ref stream, owner held,
                       std::span<const dependency> after, ended_by waits) {
  const void* first_target = nullptr;
  bool has_wait = false;
  buffer_uses uses;
  for (const mem_op& op : ops) {
    const word* target = target_of(op);
    if (target == nullptr) continue;
    const bool is_wait = std::holds_alternative<wait_value>(op);
    has_wait = has_wait || is_wait;
    if (first_target == nullptr) first_target = target->address;
    uses.add(target->within.state, is_wait ? access::watch : access::write);
  }
  stream_call call{stream, implied_device(stream, first_target, nullptr)};
  const auto submit = encode_mem_ops(ops, call.device(), call.registered);
  call_terms terms{std::move(held), after, wait_depth::signal};
  return call.guard(terms, uses, [&] {
    if (has_wait) {
      owner pending = register_wait(wait_gate);
      if (!call.capturing() && waits == ended_by::program) call.timeline()->add_wait(pending);
      call.hold(std::move(pending));
      if (waits == ended_by::program) call.hold(register_wait(unmapping_gate));
    }
    submit(call.handle());
    return false;
  });
}

}  // namespace

transfer batch_mem_op(std::span<const mem_op> ops, stream_ref stream, owner held,
                      std::span<const dependency> after) {
  return queue_mem_ops(ops, stream, std::move(held), after, ended_by::program);
}

void host_fence() noexcept {
#ifdef __aarch64__
  asm volatile("dmb osh" ::: "memory");  // C++ fences reach only as far as the other cores.
#else
  __sync_synchronize();
#endif
}

struct testing::stall::state : immovable {
  std::shared_ptr<std::uint32_t> flag{
      std::reinterpret_pointer_cast<std::uint32_t>(allocate_pinned(4))};
  std::promise<void> released;
  bool timed_out{};
  std::thread watchdog;  // Native, so that it fires even if a blocked call holds Python's lock.

  explicit state(std::chrono::nanoseconds timeout) {
    std::atomic_ref{* flag} = 0;
    watchdog = std::thread{[this, timeout, in_time = released.get_future()] {
      timed_out = in_time.wait_for(timeout) == std::future_status::timeout;
      std::atomic_ref{* flag} = 1;
    }};
  }
  ~state() { release(); }

  void release() noexcept {
    if (!watchdog.joinable()) return;
    host_fence();  // What the caller wrote during the stall comes first.
    std::atomic_ref{* flag} = 1;
    released.set_value();
    watchdog.join();
  }
};

testing::stall::stall(stream_ref stream, std::chrono::nanoseconds timeout) {
  stream_call{stream}.refuse_capture("a stall");
  state_ = std::make_unique<state>(timeout);
  const std::array<mem_op, 1> wait{wait_value{state_->flag.get(), 1}};
  queue_mem_ops(wait, stream, state_->flag, {}, ended_by::watchdog);
}

testing::stall::~stall() {
  // A forked child has no watchdog to join.
  [[maybe_unused]] const state* abandoned = forked_after_use() ? state_.release() : nullptr;
}

bool testing::stall::release() noexcept {
  if (forked_after_use()) return true;
  state_->release();
  return !state_->timed_out;
}

}  // namespace streamcopy
