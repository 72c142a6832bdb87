#pragma once

#include "kernels/basics.hpp"

namespace streamcopy::kernels {

/// In the order of `streamcopy::element_type`.
enum class number : unsigned char { float16, bfloat16, float32, float64, int32, int64 };

struct float16 {
  unsigned short bits;
};

struct bfloat16 {
  unsigned short bits;
};

template <class T, unsigned Count>
struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) pack {
  T items[Count];
};

/// `widen` gives the type that sums are kept in, and `round_into` goes back.
template <class T>
STREAMCOPY_DEVICE T widen(T value) {
  return value;
}

template <class T>
STREAMCOPY_DEVICE void round_into(T& element, T sum) {
  element = sum;
}

STREAMCOPY_DEVICE float widen(bfloat16 value) {
  return same_bits<float>(unsigned{value.bits} << 16);
}

STREAMCOPY_DEVICE void round_into(bfloat16& element, float sum) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(element.bits) : "f"(sum));
#else
  const auto bits = same_bits<unsigned>(sum);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  element.bits = is_nan ? 0x7fff : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
#endif
}

#ifdef __CUDACC__
STREAMCOPY_DEVICE float widen(float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

STREAMCOPY_DEVICE void round_into(float16& element, float sum) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(element.bits) : "f"(sum));
}
#else
#ifdef __aarch64__
using host_float16 = __fp16;
#else
using host_float16 = _Float16;
#endif

inline float widen(float16 value) {
  host_float16 native = 0;
  __builtin_memcpy(&native, &value, sizeof native);
  return native;
}

inline void round_into(float16& element, float sum) {
  element = same_bits<float16>(static_cast<host_float16>(sum));
}
#endif

/// Calls `visit` with a value of a type that has vector routes.
template <class Visit>
STREAMCOPY_DEVICE void with_vector_type(number type, Visit visit) {
  switch (type) {
    case number::float16: visit(float16{}); break;
    case number::bfloat16: visit(bfloat16{}); break;
    default: visit(float{});
  }
}

/// The same for any type. Integers are unsigned here, so that they wrap.
template <class Visit>
STREAMCOPY_DEVICE void with_type(number type, Visit visit) {
  switch (type) {
    case number::float64: visit(double{}); break;
    case number::int32: visit(unsigned{}); break;
    case number::int64: visit(u64{}); break;
    default: with_vector_type(type, visit);
  }
}

/// An element that may not be aligned to its size.
template <class T, class Gpu>
STREAMCOPY_DEVICE T load_element(Gpu& gpu, u64 address, bool aligned) {
  if (aligned) return gpu.template load<T>(address);
  pack<char, sizeof(T)> bytes;
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < sizeof(T); ++i) bytes.items[i] = gpu.template load<char>(address + i);
  return same_bits<T>(bytes);
}

template <class T, class Gpu>
STREAMCOPY_DEVICE void store_element(Gpu& gpu, u64 address, T value, bool aligned) {
  if (aligned) {
    gpu.store(address, value);
    return;
  }
  const auto bytes = same_bits<pack<char, sizeof(T)>>(value);
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < sizeof(T); ++i) gpu.store(address + i, bytes.items[i]);
}

}  // namespace streamcopy::kernels
