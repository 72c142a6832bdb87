#pragma once

// The kernels' arguments and bodies. The GPU build and the simulator compile this same code; the
// simulator runs the threads one after another. `Memory::at` turns a device address into a pointer.
// NVRTC has no standard headers, hence the plain types.

#ifdef __CUDACC__
#define STREAMCOPY_DEVICE __device__ __forceinline__
#else
#define STREAMCOPY_DEVICE inline
#endif

// X(name, arguments): every kernel. Its body is the overload of `run` for those arguments.
#define STREAMCOPY_KERNELS(X)              \
  X(copy_pieces, pieces_arguments)         \
  X(copy_few_pieces, few_pieces_arguments) \
  X(copy_rows, rows_arguments)             \
  X(copy_strided, strided_arguments)       \
  X(load_sms, load_arguments)

namespace streamcopy::kernels {

using u64 = unsigned long long;
using i64 = long long;

constexpr unsigned warp_size = 32;
constexpr unsigned block_size = 512;
constexpr unsigned most_axes = 8;

struct job {
  u64 dst;
  u64 src;
  u64 nbytes;
};

struct pieces_arguments {
  u64 table;
  u64 count;
};

/// A short table travels with the launch, which saves a trip over the link to fetch it.
struct few_pieces_arguments {
  static constexpr unsigned most = 16;
  static constexpr u64 segment_bytes = 2048;  // What a warp has in flight at once.

  u64 count;
  job pieces[most];
};

struct row_side {
  u64 data;
  u64 rows;
  i64 pitch_bytes;
  u64 index;  // Zero: the rows in order.
  i64 index_stride_bytes;
  unsigned index_bytes;
  unsigned index_signed;
};

struct rows_arguments {
  row_side dst;
  row_side src;
  u64 count;
  u64 row_bytes;
  u64 segment_bytes;
  u64 bad_index;  // Receives the position + 1 of an index that is out of range.
};

struct strided_arguments {
  u64 dst;
  u64 src;
  u64 units;
  unsigned unit_bytes;
  unsigned axes;  // Innermost first.
  u64 extent[most_axes];
  i64 dst_stride[most_axes];
  i64 src_stride[most_axes];
};

struct load_arguments {
  unsigned rounds;
};

struct alignas(16) quad {
  u64 low;
  u64 high;
};

struct thread_place {
  u64 index;
  u64 total;
};

template <class Word>
STREAMCOPY_DEVICE void warp_copy_as(char* dst, const char* src, u64 nbytes, unsigned lane) {
  const u64 to_boundary = (0 - reinterpret_cast<u64>(dst)) % sizeof(Word);
  const u64 head = to_boundary < nbytes ? to_boundary : nbytes;
  const u64 words = (nbytes - head) / sizeof(Word);
  const u64 tail = head + (words * sizeof(Word));
  auto* to = reinterpret_cast<Word*>(dst + head);
  const auto* from = reinterpret_cast<const Word*>(src + head);
  constexpr u64 step = warp_size;
  u64 i = lane;
  for (; i + (3 * step) < words; i += 4 * step) {  // Four loads in flight hide the link's latency.
    const Word first = from[i];
    const Word second = from[i + step];
    const Word third = from[i + (2 * step)];
    const Word fourth = from[i + (3 * step)];
    to[i] = first;
    to[i + step] = second;
    to[i + (2 * step)] = third;
    to[i + (3 * step)] = fourth;
  }
  for (; i < words; i += step) to[i] = from[i];
  if (lane < head) dst[lane] = src[lane];
  if (tail + lane < nbytes) dst[tail + lane] = src[tail + lane];
}

/// One lane's share of a range, in the widest words that both sides allow.
template <class Memory>
STREAMCOPY_DEVICE void warp_copy(Memory& memory, job what, unsigned lane) {
  char* dst = memory.at(what.dst, what.nbytes);
  const char* src = memory.at(what.src, what.nbytes);
  const u64 skew = what.dst ^ what.src;
  if (skew % 16 == 0) {
    warp_copy_as<quad>(dst, src, what.nbytes, lane);
  } else if (skew % 8 == 0) {
    warp_copy_as<u64>(dst, src, what.nbytes, lane);
  } else if (skew % 4 == 0) {
    warp_copy_as<unsigned>(dst, src, what.nbytes, lane);
  } else if (skew % 2 == 0) {
    warp_copy_as<unsigned short>(dst, src, what.nbytes, lane);
  } else {
    warp_copy_as<char>(dst, src, what.nbytes, lane);
  }
}

template <class Memory>
STREAMCOPY_DEVICE void run(Memory& memory, const pieces_arguments& arguments, thread_place me) {
  const auto* table =
      reinterpret_cast<const job*>(memory.at(arguments.table, arguments.count * sizeof(job)));
  for (u64 i = me.index / warp_size; i < arguments.count; i += me.total / warp_size) {
    warp_copy(memory, table[i], static_cast<unsigned>(me.index % warp_size));
  }
}

/// The warps take turns at the segments of all the pieces, laid end to end.
template <class Memory>
STREAMCOPY_DEVICE void run(Memory& memory, const few_pieces_arguments& arguments, thread_place me) {
  constexpr u64 segment = few_pieces_arguments::segment_bytes;
  u64 at = me.index / warp_size * segment;
  for (u64 i = 0; i < arguments.count; ++i) {
    const job whole = arguments.pieces[i];
    for (; at < whole.nbytes; at += me.total / warp_size * segment) {
      const u64 left = whole.nbytes - at;
      warp_copy(memory, job{whole.dst + at, whole.src + at, left < segment ? left : segment},
                static_cast<unsigned>(me.index % warp_size));
    }
    at -= (whole.nbytes + segment - 1) / segment * segment;
  }
}

/// Reads a little-endian integer. A negative one comes out above any row count.
STREAMCOPY_DEVICE u64 read_index(const char* at, unsigned nbytes, bool is_signed) {
  u64 value = 0;
  if (nbytes == 8 && reinterpret_cast<u64>(at) % 8 == 0) {
    value = *reinterpret_cast<const u64*>(at);
  } else {
    for (unsigned i = 0; i < nbytes; ++i)
      value |= u64{static_cast<unsigned char>(at[i])} << (8 * i);
  }
  const bool negative = is_signed && (value >> ((8 * nbytes) - 1)) != 0;
  return negative && nbytes < 8 ? value | (~u64{0} << (8 * nbytes)) : value;
}

template <class Memory>
STREAMCOPY_DEVICE u64 row_at(Memory& memory, const row_side& side, u64 position) {
  if (side.index == 0) return position;
  const u64 address = side.index + (position * static_cast<u64>(side.index_stride_bytes));
  return read_index(memory.at(address, side.index_bytes), side.index_bytes, side.index_signed != 0);
}

template <class Memory>
STREAMCOPY_DEVICE void run(Memory& memory, const rows_arguments& arguments, thread_place me) {
  const u64 segment = arguments.segment_bytes;
  const u64 segments = (arguments.row_bytes + segment - 1) / segment;
  const auto lane = static_cast<unsigned>(me.index % warp_size);
  for (u64 i = me.index / warp_size; i < arguments.count * segments; i += me.total / warp_size) {
    const u64 position = i / segments;
    const u64 to = row_at(memory, arguments.dst, position);
    const u64 from = row_at(memory, arguments.src, position);
    if (to >= arguments.dst.rows || from >= arguments.src.rows) {
      if (lane == 0) *reinterpret_cast<u64*>(memory.at(arguments.bad_index, 8)) = position + 1;
      continue;
    }
    const u64 offset = i % segments * segment;
    const u64 left = arguments.row_bytes - offset;
    warp_copy(
        memory,
        job{arguments.dst.data + (to * static_cast<u64>(arguments.dst.pitch_bytes)) + offset,
            arguments.src.data + (from * static_cast<u64>(arguments.src.pitch_bytes)) + offset,
            left < segment ? left : segment},
        lane);
  }
}

template <class Word, class Memory>
STREAMCOPY_DEVICE void copy_word(Memory& memory, u64 dst, u64 src) {
  *reinterpret_cast<Word*>(memory.at(dst, sizeof(Word))) =
      *reinterpret_cast<const Word*>(memory.at(src, sizeof(Word)));
}

template <class Memory>
STREAMCOPY_DEVICE void run(Memory& memory, const strided_arguments& arguments, thread_place me) {
  for (u64 i = me.index; i < arguments.units; i += me.total) {
    u64 dst = arguments.dst;
    u64 src = arguments.src;
    u64 rest = i;
    for (unsigned axis = 0; axis < most_axes && axis < arguments.axes; ++axis) {
      const u64 step = rest % arguments.extent[axis];
      rest /= arguments.extent[axis];
      dst += step * static_cast<u64>(arguments.dst_stride[axis]);
      src += step * static_cast<u64>(arguments.src_stride[axis]);
    }
    switch (arguments.unit_bytes) {
      case 16: copy_word<quad>(memory, dst, src); break;
      case 8: copy_word<u64>(memory, dst, src); break;
      case 4: copy_word<unsigned>(memory, dst, src); break;
      case 2: copy_word<unsigned short>(memory, dst, src); break;
      default: copy_word<char>(memory, dst, src);
    }
  }
}

/// Keeps the SMs busy for the tuner. It touches no memory.
template <class Memory>
STREAMCOPY_DEVICE void run(Memory& memory, const load_arguments& arguments, thread_place me) {
  auto value = static_cast<float>(me.index % block_size);
  for (unsigned i = 0; i < arguments.rounds; ++i) value = (value * 0.5F) + 1;
  // Never true, but it keeps the loop from being optimised away.
  if (value < 0) *memory.at(me.total, 1) = 0;
}

}  // namespace streamcopy::kernels
