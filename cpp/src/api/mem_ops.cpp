#include "api/mem_ops.hpp"

#include "driver/mem_ops.hpp"
#include "driver/pointers.hpp"
#include "driver/wait_gate.hpp"
#include "sync/stream_call.hpp"

namespace streamcopy {
namespace detail {
namespace {

const word* target_of(const mem_op& op) {
  return std::visit(
      [](const auto& each) -> const word* {
        if constexpr (requires { each.target; }) return &each.target;
        return nullptr;
      },
      op);
}

}  // namespace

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
  encoded_mem_ops encoded{ops, call.device(), call.registered};
  call_terms terms{std::move(held), after, wait_depth::signal};
  return call.guard(terms, uses, [&] {
    if (has_wait) {
      owner pending = register_wait();
      if (!call.capturing() && waits == ended_by::program) call.timeline()->add_wait(pending);
      call.hold(std::move(pending));
    }
    encoded.submit(call.handle());
    return false;
  });
}

}  // namespace detail

transfer batch_mem_op(std::span<const mem_op> ops, stream_ref stream, owner held,
                      std::span<const dependency> after) {
  return queue_mem_ops(ops, stream, std::move(held), after, detail::ended_by::program);
}

void host_fence() noexcept {
#ifdef __aarch64__
  asm volatile("dmb osh" ::: "memory");  // C++ fences reach only as far as the other cores.
#else
  __sync_synchronize();
#endif
}

}  // namespace streamcopy
