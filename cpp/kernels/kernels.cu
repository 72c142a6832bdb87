// After changing this file or bodies.hpp, run ci/build_ptx.py.
#include "bodies.hpp"

using namespace streamcopy::kernels;

namespace {

struct global_memory {
  __device__ char* at(u64 address, u64) { return reinterpret_cast<char*>(address); }
};

template <class Arguments>
__device__ __forceinline__ void run_thread(const Arguments& arguments) {
  global_memory memory;
  run(memory, arguments, {u64{blockIdx.x} * blockDim.x + threadIdx.x, u64{gridDim.x} * blockDim.x});
}

}  // namespace

extern "C" {

__global__ void __launch_bounds__(block_size) copy_pieces(pieces_arguments arguments) {
  run_thread(arguments);
}

__global__ void __launch_bounds__(block_size)
    copy_few_pieces(const __grid_constant__ few_pieces_arguments arguments) {
  run_thread(arguments);
}

__global__ void __launch_bounds__(block_size) copy_rows(rows_arguments arguments) {
  run_thread(arguments);
}

__global__ void __launch_bounds__(block_size) copy_strided(strided_arguments arguments) {
  run_thread(arguments);
}

// Keeps the SMs busy for the tuner. It touches no memory.
__global__ void __launch_bounds__(block_size) load_sms(unsigned rounds) {
  float value = threadIdx.x;
  for (unsigned i = 0; i < rounds; ++i) value = fmaf(value, 0.5f, 1.0f);
  if (value < 0.0f) __trap();  // Never true, but it keeps the loop from being optimised away.
}
}
