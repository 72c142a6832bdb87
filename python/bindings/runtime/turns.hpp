#pragma once

#include <chrono>

namespace bindings {

/// One call's part in sharing the GIL. Make it with the GIL, and destroy it with the GIL.
///
/// Letting go of the GIL wakes a thread that waits for it, which costs more than a small copy. So
/// threads that each make small calls in a tight loop wait here instead, and take turns of 2 ms. A
/// thread that does other work between its calls is never held back.
class turn {
 public:
  turn() noexcept;
  ~turn();
  turn(const turn&) = delete;
  turn& operator=(const turn&) = delete;

  /// Without the GIL: does the call's work, and then waits if it is another thread's turn.
  template <class Work>
  auto take(const Work& work) {
    if (!crowded_) return work();
    const auto began = std::chrono::steady_clock::now();
    auto result = work();
    wait_in_crowd(began);
    return result;
  }

 private:
  void wait_in_crowd(std::chrono::steady_clock::time_point began) noexcept;

  bool crowded_;
  bool wants_gil_{};
};

}  // namespace bindings
