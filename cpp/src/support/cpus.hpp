#pragma once

#include <sched.h>

#include <cstddef>

namespace streamcopy::detail {

/// The CPUs that the process was given. That is more than this thread's, if OpenMP has bound it.
[[nodiscard]] cpu_set_t process_cpus();

/// How many of those there are, cut down to the process's quota.
[[nodiscard]] std::size_t usable_cpus();

/// Lets the calling thread take a core as soon as it wakes. From Linux 6.12, a running thread gives
/// way at once only to one that asks for shorter time slices. Its share of the core stays the same.
void ask_for_short_slices() noexcept;

}  // namespace streamcopy::detail
