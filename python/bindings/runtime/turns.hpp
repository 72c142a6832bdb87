#pragma once

namespace bindings {

/// One call's part in sharing the GIL. Make it with the GIL, and destroy it with the GIL.
///
/// Letting go of the GIL wakes a thread that waits for it, which costs more than a small copy. So
/// threads that each make small calls in a tight loop wait here instead, and take turns of under a
/// millisecond. A thread that does other work between its calls is never held back.
class turn {
 public:
  turn() noexcept;
  ~turn();
  turn(const turn&) = delete;
  turn& operator=(const turn&) = delete;

  /// Without the GIL, once the call's work is done.
  void wait() noexcept {
    if (crowded_) wait_in_crowd();
  }

 private:
  void wait_in_crowd() noexcept;

  bool crowded_;
  bool wants_gil_{};
};

}  // namespace bindings
