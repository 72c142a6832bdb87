#include "runtime/dropping.hpp"

#include "runtime/release.hpp"

#include <atomic>

namespace bindings {
namespace {

std::atomic<bool> main_thread_asked{false};

int settle_between_bytecodes(void*) {
  main_thread_asked = false;
  try {
    settle_dropped_buffers();
    return 0;
  } catch (...) {
    set_current_error();
    return -1;
  }
}

/// Goes through the release thread, whose pause keeps the main thread from spinning on a capture.
void ask_main_thread() {
  if (main_thread_asked.exchange(true)) return;
  add_chore([] {
    if (Py_AddPendingCall(settle_between_bytecodes, nullptr) == 0) return;
    main_thread_asked = false;  // Python's queue is full.
    ask_main_thread();
  });
}

}  // namespace

void drop(sc::buffer unused) noexcept {
  if (!unused.slow_to_drop()) return;
  if (unused.unique() && on_python_thread() && PyGILState_Check() != 0) {
    without_gil([&] { unused = {}; });
  }
  unused = {};
  if (sc::has_unsettled_buffers()) ask_main_thread();
}

void settle_dropped_buffers() {
  if (sc::has_unsettled_buffers() && without_gil(sc::settle_dropped_buffers)) ask_main_thread();
}

}  // namespace bindings
