#include "dropped_memory.hpp"

#include "release.hpp"
#include "streams.hpp"

#include <algorithm>
#include <atomic>
#include <optional>
#include <vector>

namespace bindings {
namespace {

struct dropped_block {
  sc::owner memory;
  py::object stream;
  int device;
  int failures{};
};

}  // namespace

struct program_thread {
  std::vector<dropped_block> waiting;
  std::atomic<bool> ended{false};
};

namespace {

using thread_list = std::vector<std::shared_ptr<program_thread>>;

/// Those that have blocks waiting. It keeps their Python objects from dying with the thread.
thread_list& busy_threads() {
  static auto* const all = new thread_list;
  return *all;
}

struct thread_entry {
  std::shared_ptr<program_thread> state{std::make_shared<program_thread>()};
  ~thread_entry() { state->ended = true; }
};

void leave_to(const std::shared_ptr<program_thread>& thread, dropped_block block) {
  if (thread->waiting.empty()) busy_threads().push_back(thread);
  thread->waiting.push_back(std::move(block));
}

/// Nothing if the stream was closed. Asks twice, since a signal handler may be what raised.
std::optional<sc::stream_ref> open_handle(py::handle stream) {
  for (int tries = 0; tries < 2; ++tries) {
    try {
      return to_stream(stream).handle;
    } catch (const python_error&) {
      if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw;
      PyErr_Clear();
    }
  }
  return {};
}

/// False if it has to be tried again, as when the stream captures.
bool hand_to_stream(dropped_block& block) {
  try {
    const auto handle = open_handle(block.stream);
    return !handle || without_gil([&] {
      return sc::keep_alive_unless_capturing(*handle, block.device, block.memory);
    });
  } catch (const std::exception&) {
    if (++block.failures < 3) return false;
    static auto* const leaked = new std::vector<sc::owner>;  // Safer than guessing.
    leaked->push_back(block.memory);
    return true;
  }
}

bool main_thread_asked = false;

int settle_between_bytecodes(void*) {
  main_thread_asked = false;
  try {
    settle_dropped_memory();
    return 0;
  } catch (...) {
    set_current_error();
    return -1;
  }
}

/// False if Python's queue of pending calls is full.
bool ask_main_thread() {
  if (!main_thread_asked) {
    main_thread_asked = Py_AddPendingCall(settle_between_bytecodes, nullptr) == 0;
  }
  return main_thread_asked;
}

/// Goes through the release thread, whose pause keeps the main thread from spinning on a capture.
void ask_main_thread_later() {
  static bool queued = false;
  if (std::exchange(queued, true)) return;
  add_chore([] {
    queued = !ask_main_thread();
    return !queued;
  });
}

std::vector<dropped_block> take_blocks_for(const std::shared_ptr<program_thread>& thread) {
  std::vector<dropped_block> taken;
  std::erase_if(busy_threads(), [&](const std::shared_ptr<program_thread>& each) {
    if (each != thread && !each->ended) return false;
    std::ranges::move(each->waiting, std::back_inserter(taken));
    each->waiting.clear();
    return true;
  });
  return taken;
}

}  // namespace

const std::shared_ptr<program_thread>& main_program_thread() {
  static const auto* const main = new std::shared_ptr{std::make_shared<program_thread>()};
  return *main;
}

const std::shared_ptr<program_thread>& this_program_thread() {
  if (on_main_thread() || on_release_thread()) return main_program_thread();
  thread_local const thread_entry entry;
  return entry.state;
}

void outlast_stream(sc::owner memory, py::object stream, int device,
                    const std::shared_ptr<program_thread>& stand_in) noexcept {
  auto thread = on_release_thread() ? stand_in : this_program_thread();
  if (thread->ended) thread = main_program_thread();
  leave_to(thread, {std::move(memory), std::move(stream), device});
  if (thread == main_program_thread()) {  // Not at once: a destructor cannot pass on a Ctrl-C.
    if (!ask_main_thread()) ask_main_thread_later();
    return;
  }
  const py::error_scope saved;
  try {
    settle_dropped_memory();
  } catch (...) {  // The blocks still wait.
    PyErr_Clear();
  }
}

void settle_dropped_memory() {
  if (busy_threads().empty() || on_release_thread() || sc::forked_after_use()) return;
  const auto& thread = this_program_thread();
  auto blocks = take_blocks_for(thread);
  const auto put_back_the_rest = [&] {
    for (auto& each : blocks) {
      if (each.memory) leave_to(thread, std::move(each));
    }
    if (on_main_thread() && !thread->waiting.empty()) ask_main_thread_later();
  };
  try {
    for (auto& each : blocks) {
      if (hand_to_stream(each)) without_gil([&] { each.memory.reset(); });
    }
  } catch (const python_error&) {
    put_back_the_rest();
    throw;
  }
  put_back_the_rest();
}

std::size_t dropped_memory_pending() { return this_program_thread()->waiting.size(); }

}  // namespace bindings
