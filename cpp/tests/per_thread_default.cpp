// As nvcc's --default-stream per-thread would compile it.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include <streamcopy/stream.hpp>

std::uintptr_t handle_zero_in_a_per_thread_file() {
  return streamcopy::stream_ref{nullptr}.integer();
}
