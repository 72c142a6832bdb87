#pragma once

#include "kernels/indices.hpp"

namespace streamcopy::kernels {

struct job {
  u64 dst;
  u64 src;
  u64 nbytes;
};

struct pieces_arguments {
  u64 table;
  u64 count;
  u64 dst_offset;  // Added to each address in the table.
  u64 src_offset;
};

/// A short table travels with the launch, which saves a trip over the link to fetch it.
struct few_pieces_arguments {
  static constexpr unsigned most = 16;
  static constexpr u64 segment_bytes = 2048;  // What a warp has in flight at once.

  u64 count;
  job pieces[most];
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

/// A block takes a stretch of the jobs. Its threads each fetch one, so that a table in host memory
/// is read in few trips, and then its warps each copy one.
template <class Gpu, class Fetch>
STREAMCOPY_DEVICE void copy_jobs(Gpu& gpu, u64 count, thread_place me, Fetch fetch) {
  struct batch {
    job jobs[block_size];
  };
  auto& fetched = gpu.template shared<batch>().jobs;
  const u64 warps = me.total / warp_size;
  const u64 stretch = (count + warps - 1) / warps * warps_in_a_block;
  const u64 end = least((me.block() + 1) * stretch, count);
  for (u64 first = me.block() * stretch; first < end; first += block_size) {
    const auto here = static_cast<unsigned>(least<u64>(end - first, block_size));
    if (me.in_block() < here) fetched[me.in_block()] = fetch(first + me.in_block());
    gpu.sync_block();
    for (unsigned i = me.in_block() / warp_size; i < here; i += warps_in_a_block) {
      if (fetched[i].nbytes > 0) warp_copy(gpu, fetched[i], me.in_block() % warp_size);
    }
    if (first + block_size < end) gpu.sync_block();
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const pieces_arguments& arguments, thread_place me) {
  copy_jobs(gpu, arguments.count, me, [&](u64 i) {
    const job listed = gpu.template load<job>(arguments.table + (i * sizeof(job)));
    return job{listed.dst + arguments.dst_offset, listed.src + arguments.src_offset, listed.nbytes};
  });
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

/// Keeps the SMs busy for the tuner. It touches no memory.
template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const load_arguments& arguments, thread_place me) {
  auto value = static_cast<float>(me.index % block_size);
  for (unsigned i = 0; i < arguments.rounds; ++i) value = (value * 0.5F) + 1;
  // Never true, but it keeps the loop from being optimised away.
  if (value < 0) *gpu.at(me.total, 1) = 0;
}

}  // namespace streamcopy::kernels
