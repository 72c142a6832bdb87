#pragma once

#include "driver/context.hpp"

namespace streamcopy::detail {

/// Keeps the calling thread from ending, for up to 10 s, while its per-thread stream in `context`
/// has work. The driver would wait for that work too, but under a lock that making or destroying a
/// stream needs, and it can deadlock there. The main thread never waits, so exit does not either.
void drain_at_thread_exit(context_handle context);

}  // namespace streamcopy::detail
