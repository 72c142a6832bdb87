#pragma once

#include "kernels/basics.hpp"

namespace streamcopy::kernels {

struct row_side {
  u64 data;
  u64 rows;
  i64 pitch_bytes;
  u64 index;  // Zero: the rows in order.
  i64 index_stride_bytes;
  unsigned index_bytes;
  unsigned index_signed;

  [[nodiscard]] STREAMCOPY_DEVICE u64 address(u64 row) const {
    return data + (row * static_cast<u64>(pitch_bytes));
  }
  [[nodiscard]] STREAMCOPY_DEVICE u64 index_address(u64 position) const {
    return index + (position * static_cast<u64>(index_stride_bytes));
  }
};

/// Reads a little-endian integer. A negative one comes out above any row count.
STREAMCOPY_DEVICE u64 read_index(const char* at, unsigned nbytes, bool is_signed) {
  u64 value = 0;
  if (nbytes == 8 && reinterpret_cast<u64>(at) % 8 == 0) {
    value = *reinterpret_cast<const u64*>(at);
  } else {
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (unsigned i = 0; i < nbytes; ++i)
      value |= u64{static_cast<unsigned char>(at[i])} << (8 * i);
  }
  const bool negative = is_signed && (value >> ((8 * nbytes) - 1)) != 0;
  return negative && nbytes < 8 ? value | (~u64{0} << (8 * nbytes)) : value;
}

template <class Gpu>
STREAMCOPY_DEVICE u64 row_at(Gpu& gpu, const row_side& side, u64 position) {
  if (side.index == 0) return position;
  return read_index(gpu.at(side.index_address(position), side.index_bytes), side.index_bytes,
                    side.index_signed != 0);
}

/// Turns positions into rows. The usual types have all their loads in flight at once.
template <class Gpu, unsigned Count>
STREAMCOPY_DEVICE void look_up(Gpu& gpu, const row_side& side, u64 (&each)[Count]) {
  if (side.index == 0) return;
  const u64 low_bits = side.index | static_cast<u64>(side.index_stride_bytes);
  if (side.index_bytes == 8 && low_bits % 8 == 0) {
    STREAMCOPY_UNROLL
    for (u64& one : each) one = gpu.template load<u64>(side.index_address(one));
  } else if (side.index_bytes == 4 && low_bits % 4 == 0) {
    const u64 kept = side.index_signed != 0 ? ~u64{0} : ~0U;
    STREAMCOPY_UNROLL
    for (u64& one : each) one = i64{gpu.template load<int>(side.index_address(one))} & kept;
  } else {
    STREAMCOPY_UNROLL
    for (u64& one : each) one = row_at(gpu, side, one);
  }
}

/// The rows of a call, and where an index that is out of range is reported.
struct row_pairs {
  row_side dst;
  row_side src;
  u64 count;
  u64 bad_index;  // Receives the position + 1. Zero: the kernel fails an assertion instead.

  template <class Gpu>
  STREAMCOPY_DEVICE void report(Gpu& gpu, u64 position_plus_one) const {
    if (position_plus_one == 0) return;
    if (bad_index == 0) {
      gpu.fail_on_index();
    } else {
      gpu.store(bad_index, position_plus_one);
    }
  }
};

}  // namespace streamcopy::kernels
