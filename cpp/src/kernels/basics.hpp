#pragma once

// NVRTC has no standard headers, hence the plain types and arrays in this folder.

#ifdef __CUDACC__
#define STREAMCOPY_DEVICE __device__ __forceinline__
#define STREAMCOPY_UNROLL _Pragma("unroll")
#else
#define STREAMCOPY_DEVICE inline
#define STREAMCOPY_UNROLL
#endif

namespace streamcopy::kernels {

using u64 = unsigned long long;
using i64 = long long;

constexpr unsigned warp_size = 32;
constexpr unsigned block_size = 512;
constexpr unsigned warps_in_a_block = block_size / warp_size;

struct alignas(16) quad {
  unsigned words[4];
};

struct thread_place {
  u64 index;
  u64 total;

  [[nodiscard]] STREAMCOPY_DEVICE unsigned in_block() const { return index % block_size; }
  [[nodiscard]] STREAMCOPY_DEVICE u64 block() const { return index / block_size; }
  [[nodiscard]] STREAMCOPY_DEVICE u64 blocks() const { return total / block_size; }
};

template <class T>
STREAMCOPY_DEVICE T least(T one, T other) {
  return one < other ? one : other;
}

template <class To, class From>
STREAMCOPY_DEVICE To same_bits(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
#ifdef __CUDACC__
  memcpy(&result, &value, sizeof result);
#else
  __builtin_memcpy(&result, &value, sizeof result);
#endif
  return result;
}

}  // namespace streamcopy::kernels
