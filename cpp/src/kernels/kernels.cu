// After changing this file or bodies.hpp, run ci/build_ptx.py.
#include "bodies.hpp"

using namespace streamcopy::kernels;

namespace {

struct global_memory {
  __device__ char* at(u64 address, u64) { return reinterpret_cast<char*>(address); }
};

}  // namespace

#define STREAMCOPY_DEFINE(name, Arguments)                                          \
  extern "C" __global__ void __launch_bounds__(block_size)                          \
      name(const __grid_constant__ Arguments arguments) {                           \
    global_memory memory;                                                           \
    run(memory, arguments,                                                          \
        {u64{blockIdx.x} * blockDim.x + threadIdx.x, u64{gridDim.x} * blockDim.x}); \
  }
STREAMCOPY_KERNELS(STREAMCOPY_DEFINE)
