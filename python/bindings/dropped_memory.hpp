#pragma once

#include "python.hpp"

#include <memory>

// Other code's work on a stream may still use a dropped array, so its memory waits for an event on
// that stream. Recording one while another thread begins or ends a capture there can crash the
// driver, so our own threads never do it: a thread of the program does. All of it needs the GIL.
namespace bindings {

/// A thread of the program, and the memory that waits for it to record an event.
struct program_thread;

/// On the release thread, the main thread stands in.
[[nodiscard]] const std::shared_ptr<program_thread>& this_program_thread();

[[nodiscard]] const std::shared_ptr<program_thread>& main_program_thread();

/// Holds `memory` until `stream` has passed what it has queued by now. The calling thread sees to
/// that, unless it is the release thread, which leaves it to `stand_in`: the main thread acts as
/// soon as it runs Python code, and any other at its next call.
void outlast_stream(sc::owner memory, py::object stream, int device,
                    const std::shared_ptr<program_thread>& stand_in) noexcept;

/// Records the events that wait for this thread, or for one that has ended.
void settle_dropped_memory();

/// How many blocks still wait for this thread.
[[nodiscard]] std::size_t dropped_memory_pending();

}  // namespace bindings
