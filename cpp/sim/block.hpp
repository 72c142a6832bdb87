#pragma once

#include <ucontext.h>

#include <cstddef>
#include <exception>
#include <functional>
#include <random>
#include <vector>

namespace sim {

/// Runs the threads of one block as fibers, which take turns in a random order. A kernel that lacks
/// an atomic or a barrier therefore goes wrong here, as it would on a GPU.
class thread_block {
 public:
  /// Rethrows what a thread threw. Only the engine calls it.
  void run(unsigned threads, const std::function<void(unsigned)>& body);

  // The rest is for the running thread.

  /// May let others run.
  void interleave();

  /// Waits until each thread of its group of `size` has arrived or ended.
  void barrier(unsigned size);

  [[nodiscard]] unsigned thread() const noexcept { return current_; }

 private:
  struct fiber {
    ucontext_t context;
    std::byte* stack;
    unsigned waits_for;  // The size of its barrier, or zero.
    bool ended;
  };

  static void enter(unsigned high, unsigned low);
  void suspend();
  void open_barrier(unsigned member, unsigned size);

  std::vector<fiber> fibers_;
  std::vector<unsigned> runnable_;
  ucontext_t scheduler_{};
  const std::function<void(unsigned)>* body_{};
  unsigned current_{};
  std::exception_ptr failure_;
  std::minstd_rand chance_;
};

}  // namespace sim
