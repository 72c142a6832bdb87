#include "block.hpp"

#include "kernels/basics.hpp"
#include "world.hpp"

#include <algorithm>
#include <span>

namespace sim {
namespace {
constexpr std::size_t stack_bytes = std::size_t{128} << 10;
}

void thread_block::enter(unsigned high, unsigned low) {
  auto& self = *reinterpret_cast<thread_block*>((std::uintptr_t{high} << 32) | low);
  for (;;) {  // A fiber serves one block after another.
    try {
      (*self.body_)(self.current_);
    } catch (const refusal&) {
      self.failure_ = std::current_exception();
    }
    self.fibers_[self.current_].ended = true;
    self.suspend();
  }
}

void thread_block::run(unsigned threads, const std::function<void(unsigned)>& body) {
  using namespace streamcopy::kernels;
  if (fibers_.empty()) {
    fibers_.resize(block_size);
    const auto self = reinterpret_cast<std::uintptr_t>(this);
    for (fiber& each : fibers_) {
      getcontext(&each.context);
      each.stack = static_cast<std::byte*>(::operator new(stack_bytes));
      each.context.uc_stack = {.ss_sp = each.stack, .ss_size = stack_bytes};
      makecontext(&each.context, reinterpret_cast<void (*)()>(enter), 2,
                  static_cast<unsigned>(self >> 32), static_cast<unsigned>(self));
    }
  }
  body_ = &body;
  for (unsigned i = 0; i < threads; ++i) {
    fibers_[i].ended = false;
    runnable_.push_back(i);
  }
  while (!runnable_.empty()) {
    std::swap(runnable_[chance_() % runnable_.size()], runnable_.back());
    current_ = runnable_.back();
    const fiber& chosen = fibers_[current_];
    swapcontext(&scheduler_, &chosen.context);
    if (!chosen.ended && chosen.waits_for == 0) continue;
    runnable_.pop_back();
    open_barrier(current_, warp_size);
    if (runnable_.empty()) open_barrier(0, threads);
  }
  if (!std::ranges::all_of(std::span{fibers_}.first(threads), &fiber::ended)) {
    violation("a kernel's threads wait at different barriers");
    std::abort();
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void thread_block::open_barrier(unsigned member, unsigned size) {
  const unsigned first = member / size * size;
  const auto arrived = [size](const fiber& each) { return each.ended || each.waits_for == size; };
  if (!std::ranges::all_of(std::span{fibers_}.subspan(first, size), arrived)) return;
  for (unsigned i = first; i < first + size; ++i) {
    if (std::exchange(fibers_[i].waits_for, 0) != 0) runnable_.push_back(i);
  }
}

void thread_block::suspend() { swapcontext(&fibers_[current_].context, &scheduler_); }

void thread_block::interleave() {
  if (chance_() % 8 == 0) suspend();
}

void thread_block::barrier(unsigned size) {
  fibers_[current_].waits_for = size;
  suspend();
  if (failure_) std::rethrow_exception(failure_);  // A fault ends the whole block.
}

}  // namespace sim
