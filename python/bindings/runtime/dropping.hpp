#pragma once

#include "runtime/python.hpp"

// Dropping a buffer records events on the streams that took it. What the core has to put off is
// done at the right thread's next call, or by the main thread as soon as it runs Python code.
namespace bindings {

/// On any thread, with or without the GIL.
void drop(sc::buffer unused) noexcept;

/// Records the events that were left to this thread.
void settle_dropped_buffers();

}  // namespace bindings
