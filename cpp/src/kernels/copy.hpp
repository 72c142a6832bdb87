#pragma once

#include "kernels/indices.hpp"

namespace streamcopy::kernels {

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
template <class Gpu>
STREAMCOPY_DEVICE void warp_copy(Gpu& gpu, job what, unsigned lane) {
  char* dst = gpu.at(what.dst, what.nbytes);
  const char* src = gpu.at(what.src, what.nbytes);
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

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const pieces_arguments& arguments, thread_place me) {
  const auto* table =
      reinterpret_cast<const job*>(gpu.at(arguments.table, arguments.count * sizeof(job)));
  for (u64 i = me.index / warp_size; i < arguments.count; i += me.total / warp_size) {
    warp_copy(gpu, table[i], static_cast<unsigned>(me.index % warp_size));
  }
}

/// The warps take turns at the segments of all the pieces, laid end to end.
template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const few_pieces_arguments& arguments, thread_place me) {
  constexpr u64 segment = few_pieces_arguments::segment_bytes;
  u64 at = me.index / warp_size * segment;
  for (u64 i = 0; i < arguments.count; ++i) {
    const job whole = arguments.pieces[i];
    for (; at < whole.nbytes; at += me.total / warp_size * segment) {
      const u64 left = whole.nbytes - at;
      warp_copy(gpu, job{whole.dst + at, whole.src + at, left < segment ? left : segment},
                static_cast<unsigned>(me.index % warp_size));
    }
    at -= (whole.nbytes + segment - 1) / segment * segment;
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const rows_arguments& arguments, thread_place me) {
  const u64 segment = arguments.segment_bytes;
  const u64 segments = (arguments.row_bytes + segment - 1) / segment;
  const auto lane = static_cast<unsigned>(me.index % warp_size);
  for (u64 i = me.index / warp_size; i < arguments.count * segments; i += me.total / warp_size) {
    const u64 position = i / segments;
    const u64 to = row_at(gpu, arguments.dst, position);
    const u64 from = row_at(gpu, arguments.src, position);
    if (to >= arguments.dst.rows || from >= arguments.src.rows) {
      if (lane == 0) *reinterpret_cast<u64*>(gpu.at(arguments.bad_index, 8)) = position + 1;
      continue;
    }
    const u64 offset = i % segments * segment;
    const u64 left = arguments.row_bytes - offset;
    warp_copy(
        gpu,
        job{arguments.dst.data + (to * static_cast<u64>(arguments.dst.pitch_bytes)) + offset,
            arguments.src.data + (from * static_cast<u64>(arguments.src.pitch_bytes)) + offset,
            left < segment ? left : segment},
        lane);
  }
}

template <class Word, class Gpu>
STREAMCOPY_DEVICE void copy_word(Gpu& gpu, u64 dst, u64 src) {
  *reinterpret_cast<Word*>(gpu.at(dst, sizeof(Word))) =
      *reinterpret_cast<const Word*>(gpu.at(src, sizeof(Word)));
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const strided_arguments& arguments, thread_place me) {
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
      case 16: copy_word<quad>(gpu, dst, src); break;
      case 8: copy_word<u64>(gpu, dst, src); break;
      case 4: copy_word<unsigned>(gpu, dst, src); break;
      case 2: copy_word<unsigned short>(gpu, dst, src); break;
      default: copy_word<char>(gpu, dst, src);
    }
  }
}

/// Keeps the SMs busy for the tuner. It touches no memory.
template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const load_arguments& arguments, thread_place me) {
  auto value = static_cast<float>(me.index % block_size);
  for (unsigned i = 0; i < arguments.rounds; ++i) value = (value * 0.5F) + 1;
  // Never true, but it keeps the loop from being optimised away.
  if (value < 0) *gpu.at(me.total, 1) = 0;
}

}  // namespace streamcopy::kernels
