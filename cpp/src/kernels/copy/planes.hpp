#pragma once

#include "kernels/copy/views.hpp"

// Between pixels of 2 to 4 channels and a plane for each channel, in whole loads and stores.
namespace streamcopy::kernels {

/// A point is 16 bytes of each plane. All that it touches is aligned to 16 bytes.
struct planes_arguments : strided_arguments {
  i64 plane_stride;
  unsigned channels;
  bool to_planes;
};

/// Unrolled, so that it happens in registers.
template <unsigned Channels, unsigned UnitBytes, bool ToPlanes, class Gpu>
STREAMCOPY_DEVICE void regroup(Gpu& gpu, view_place place, i64 plane_stride) {
  constexpr unsigned units = sizeof(quad) / UnitBytes;
  constexpr unsigned mask = ~0U >> (32 - (8 * UnitBytes));
  constexpr i64 packed = sizeof(quad);
  quad in[Channels];
  quad out[Channels] = {};
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < Channels; ++i) {
    in[i] = gpu.template load<quad>(place.src + (i * (ToPlanes ? packed : plane_stride)));
  }
  STREAMCOPY_UNROLL
  for (unsigned unit = 0; unit < Channels * units; ++unit) {
    const unsigned planar = unit * UnitBytes;
    const unsigned mixed = ((unit % units * Channels) + (unit / units)) * UnitBytes;
    const unsigned to = ToPlanes ? planar : mixed;
    const unsigned from = ToPlanes ? mixed : planar;
    const unsigned value = (in[from / 16].words[from / 4 % 4] >> (from % 4 * 8)) & mask;
    out[to / 16].words[to / 4 % 4] |= value << (to % 4 * 8);
  }
  STREAMCOPY_UNROLL
  for (unsigned i = 0; i < Channels; ++i) {
    gpu.store(place.dst + (i * (ToPlanes ? plane_stride : packed)), out[i]);
  }
}

template <unsigned Channels, bool ToPlanes, class Gpu>
STREAMCOPY_DEVICE void regroup(Gpu& gpu, view_place place, const planes_arguments& arguments) {
  switch (arguments.unit_bytes) {
    case 4: regroup<Channels, 4, ToPlanes>(gpu, place, arguments.plane_stride); break;
    case 2: regroup<Channels, 2, ToPlanes>(gpu, place, arguments.plane_stride); break;
    default: regroup<Channels, 1, ToPlanes>(gpu, place, arguments.plane_stride);
  }
}

template <bool ToPlanes, class Gpu>
STREAMCOPY_DEVICE void regroup(Gpu& gpu, view_place place, const planes_arguments& arguments) {
  switch (arguments.channels) {
    case 4: regroup<4, ToPlanes>(gpu, place, arguments); break;
    case 3: regroup<3, ToPlanes>(gpu, place, arguments); break;
    default: regroup<2, ToPlanes>(gpu, place, arguments);
  }
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const planes_arguments& arguments, thread_place me) {
  for (u64 i = me.index; i < arguments.points; i += me.total) {
    const view_place place = arguments.at(i, 0);
    if (arguments.to_planes) {
      regroup<true>(gpu, place, arguments);
    } else {
      regroup<false>(gpu, place, arguments);
    }
  }
}

}  // namespace streamcopy::kernels
