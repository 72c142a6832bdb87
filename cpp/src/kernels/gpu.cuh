#pragma once

#include "kernels/numbers.hpp"

namespace streamcopy::kernels {

/// Not by `__cvta_global_to_generic`, on which NVRTC 12.8 can loop for ever.
template <class T>
STREAMCOPY_DEVICE T* global(u64 address) {
  return reinterpret_cast<T*>(address);
}

/// What a kernel's body may ask of the machine. The simulator has the same members.
struct gpu {
  /// A pointer to some bytes of global memory.
  STREAMCOPY_DEVICE char* at(u64 address, u64) { return reinterpret_cast<char*>(address); }

  template <class T>
  STREAMCOPY_DEVICE T load(u64 address) {
    return *global<T>(address);
  }

  /// For bytes that the kernel never writes. They are the first to leave the cache.
  STREAMCOPY_DEVICE quad load_once(u64 address) {
    quad value;
    auto& [a, b, c, d] = value.words;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "l"(address));
    return value;
  }

  template <class T>
  STREAMCOPY_DEVICE void store(u64 address, const T& value) {
    *global<T>(address) = value;
  }

  /// The block's one instance, not initialised.
  template <class T>
  STREAMCOPY_DEVICE T& shared() {
    __shared__ T instance;
    return instance;
  }

  STREAMCOPY_DEVICE void sync_block() { __syncthreads(); }
  STREAMCOPY_DEVICE void sync_warp() { __syncwarp(); }
  STREAMCOPY_DEVICE unsigned count_bits(unsigned mask) { return __popc(mask); }

  /// The whole warp calls these two.
  STREAMCOPY_DEVICE unsigned greatest_in_warp(unsigned value) {
    STREAMCOPY_UNROLL
    for (unsigned step = 1; step < warp_size; step *= 2) {
      value = max(value, __shfl_xor_sync(~0U, value, step));
    }
    return value;
  }

  STREAMCOPY_DEVICE unsigned sum_of_earlier_lanes(unsigned value) {
    unsigned sum = value;
    STREAMCOPY_UNROLL
    for (unsigned step = 1; step < warp_size; step *= 2) {
      const unsigned below = __shfl_up_sync(~0U, sum, step);
      if (threadIdx.x % warp_size >= step) sum += below;
    }
    return sum - value;
  }

  /// The present lanes whose low `bits` of `value` equal this one's. The whole warp calls it.
  STREAMCOPY_DEVICE unsigned match(unsigned value, unsigned bits, bool present) {
    unsigned peers = __ballot_sync(~0U, present);
    STREAMCOPY_UNROLL
    for (unsigned bit = 0; bit < 10; ++bit) {
      if (bit == bits) break;
      const bool set = (value >> bit & 1) != 0;
      const unsigned with_it = __ballot_sync(~0U, set);
      peers &= set ? with_it : ~with_it;
    }
    return peers;
  }

  /// Atomically, in global memory, after all that the block wrote before its last barrier.
  STREAMCOPY_DEVICE unsigned fetch_add(u64 address, unsigned amount) {
    __threadfence();
    return atomicAdd(global<unsigned>(address), amount);
  }

  /// Atomically sets a word of global memory if it is zero. Returns what it has now.
  STREAMCOPY_DEVICE u64 claim(u64 address, u64 value) {
    const u64 before = atomicCAS(global<u64>(address), 0, value);
    return before != 0 ? before : value;
  }

  /// Waits for a counter of `fetch_add`. After its next barrier, the block sees what those that
  /// added wrote.
  STREAMCOPY_DEVICE void await_count(u64 address, unsigned count) {
    while (*global<volatile unsigned>(address) < count) __nanosleep(50);
    __threadfence();
  }

  /// Atomically, in shared memory. Returns the old value.
  STREAMCOPY_DEVICE unsigned increment(unsigned& counter) { return atomicAdd(&counter, 1U); }

#define STREAMCOPY_ATOMIC_ADD(T, type, constraint)                                       \
  STREAMCOPY_DEVICE void atomic_add(u64 address, T value) {                              \
    asm volatile("red.global.add." type " [%0], %1;" ::"l"(address), constraint(value)); \
  }
  STREAMCOPY_ATOMIC_ADD(float, "f32", "f")  // It takes a denormal for zero.
  STREAMCOPY_ATOMIC_ADD(double, "f64", "d")
  STREAMCOPY_ATOMIC_ADD(unsigned, "u32", "r")
  STREAMCOPY_ATOMIC_ADD(u64, "u64", "l")

  STREAMCOPY_DEVICE void atomic_add(u64 address, float16 value) {
    asm volatile("red.global.add.noftz.f16 [%0], %1;" ::"l"(address), "h"(value.bits));
  }

  /// Two elements of the sample's type.
  STREAMCOPY_DEVICE void atomic_add_pair(u64 address, unsigned pair, float16) {
    asm volatile("red.global.add.noftz.f16x2 [%0], %1;" ::"l"(address), "r"(pair));
  }

#if __CUDA_ARCH__ >= 900
  STREAMCOPY_DEVICE void atomic_add(u64 address, bfloat16 value) {
    asm volatile("red.global.add.noftz.bf16 [%0], %1;" ::"l"(address), "h"(value.bits));
  }

  STREAMCOPY_DEVICE void atomic_add_pair(u64 address, unsigned pair, bfloat16) {
    asm volatile("red.global.add.noftz.bf16x2 [%0], %1;" ::"l"(address), "r"(pair));
  }
#else
  STREAMCOPY_DEVICE void atomic_add(u64 address, bfloat16 value) {
    auto* target = global<unsigned short>(address);
    for (unsigned short seen = *target;;) {
      bfloat16 sum;
      round_into(sum, widen(bfloat16{seen}) + widen(value));
      const unsigned short found = atomicCAS(target, seen, sum.bits);
      if (found == seen) return;
      seen = found;
    }
  }

  STREAMCOPY_DEVICE void atomic_add_pair(u64 address, unsigned pair, bfloat16) {
    const auto [low, high] = same_bits<pack<bfloat16, 2> >(pair).items;
    if (low.bits != 0x8000) atomic_add(address, low);
    if (high.bits != 0x8000) atomic_add(address + 2, high);
  }
#endif

#define STREAMCOPY_ADD_WORDS(type)                                                                 \
  STREAMCOPY_UNROLL                                                                                \
  for (unsigned i = 0; i < 4; ++i) {                                                               \
    asm volatile("red.global.add." type " [%0], %1;" ::"l"(address + 4 * i), "r"(value.words[i])); \
  }

#if __CUDA_ARCH__ >= 900
#define STREAMCOPY_ADD_VECTOR(rounding, type)                                                     \
  if (aligned_to_16) {                                                                            \
    asm volatile("red.global.add." rounding "v4." type " [%0], {%1, %2, %3, %4};" ::"l"(address), \
                 "r"(value.words[0]), "r"(value.words[1]), "r"(value.words[2]),                   \
                 "r"(value.words[3]));                                                            \
  } else {                                                                                        \
    STREAMCOPY_ADD_WORDS(rounding type)                                                           \
  }
#define STREAMCOPY_ADD_IN_BULK(type)                                                     \
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add." type            \
               " [%0], [%1], %2;" ::"l"(address),                                        \
               "r"(static_cast<unsigned>(__cvta_generic_to_shared(staged))), "r"(nbytes) \
               : "memory")
#define STREAMCOPY_ON_SM_90(...) __VA_ARGS__
#else
#define STREAMCOPY_ADD_VECTOR(rounding, type) STREAMCOPY_ADD_WORDS(rounding type)
#define STREAMCOPY_ON_SM_90(...) __trap()
#endif

  /// 16 bytes of the sample's type, to an address that is aligned to 4 at least.
  STREAMCOPY_DEVICE void atomic_add_vector(u64 address, quad value, float, bool aligned_to_16){
      STREAMCOPY_ADD_VECTOR("", "f32")} STREAMCOPY_DEVICE
      void atomic_add_vector(u64 address, quad value, float16, bool aligned_to_16){
          STREAMCOPY_ADD_VECTOR("noftz.", "f16x2")} STREAMCOPY_DEVICE
      void atomic_add_vector(u64 address, quad value, bfloat16, bool aligned_to_16) {
    STREAMCOPY_ON_SM_90(STREAMCOPY_ADD_VECTOR("noftz.", "bf16x2"));
  }

  /// Starts adding shared memory to global memory. Both are aligned to 16 bytes.
  STREAMCOPY_DEVICE void add_in_bulk(u64 address, const quad* staged, unsigned nbytes, float) {
    STREAMCOPY_ON_SM_90(STREAMCOPY_ADD_IN_BULK("f32"));
  }
  STREAMCOPY_DEVICE void add_in_bulk(u64 address, const quad* staged, unsigned nbytes, float16) {
    STREAMCOPY_ON_SM_90(STREAMCOPY_ADD_IN_BULK("noftz.f16"));
  }
  STREAMCOPY_DEVICE void add_in_bulk(u64 address, const quad* staged, unsigned nbytes, bfloat16) {
    STREAMCOPY_ON_SM_90(STREAMCOPY_ADD_IN_BULK("noftz.bf16"));
  }

  /// Lets `add_in_bulk` see what this thread has written to shared memory.
  STREAMCOPY_DEVICE void publish_to_bulk() {
    STREAMCOPY_ON_SM_90(asm volatile("fence.proxy.async.shared::cta;" :: : "memory"));
  }

  /// Waits until this thread's `add_in_bulk`s have read their shared memory.
  STREAMCOPY_DEVICE void await_bulk_reads() {
    STREAMCOPY_ON_SM_90(
        asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" :: : "memory"));
  }

  /// Ends the context with a device-side assertion.
  STREAMCOPY_DEVICE void fail_on_index() {
    __assertfail("index out of bounds", "streamcopy", 0, "add_rows", 1);
  }
};

}  // namespace streamcopy::kernels
