#pragma once

#include "kernels/copy/views.hpp"
#include "kernels/numbers.hpp"

namespace streamcopy::kernels {

/// In the order of `streamcopy::cast_type`.
enum class cast_number : unsigned char { uint8 = 1, float16, bfloat16, float32, float64 };

/// A thread converts one element, or with `by_fours` four neighbours. All are aligned.
struct cast_arguments : strided_arguments {
  cast_number dst_type;
  cast_number src_type;
  bool by_fours;
};

template <class Visit>
STREAMCOPY_DEVICE void with_cast_type(cast_number type, Visit visit) {
  switch (type) {
    case cast_number::float16: visit(float16{}); break;
    case cast_number::bfloat16: visit(bfloat16{}); break;
    case cast_number::float32: visit(float{}); break;
    default: visit(double{});
  }
}

/// Every value passes through `float`, as in PyTorch. So a `double` is rounded twice on its way to
/// 16 bits.
template <unsigned Count, class Gpu>
STREAMCOPY_DEVICE void cast_elements(Gpu& gpu, const cast_arguments& arguments, view_place place) {
  float values[Count];
  const auto load = [&](auto sample) {
    const auto loaded = gpu.template load<pack<decltype(sample), Count>>(place.src);
    STREAMCOPY_UNROLL
    for (unsigned i = 0; i < Count; ++i) values[i] = static_cast<float>(widen(loaded.items[i]));
  };
  if (arguments.src_type == cast_number::uint8) {
    load(static_cast<unsigned char>(0));
  } else {
    with_cast_type(arguments.src_type, load);
  }
  with_cast_type(arguments.dst_type, [&](auto sample) {
    pack<decltype(sample), Count> rounded;
    STREAMCOPY_UNROLL
    for (unsigned i = 0; i < Count; ++i) {
      round_into(rounded.items[i], static_cast<decltype(widen(sample))>(values[i]));
    }
    gpu.store(place.dst, rounded);
  });
}

template <class Gpu>
STREAMCOPY_DEVICE void run(Gpu& gpu, const cast_arguments& arguments, thread_place me) {
  for (u64 i = me.index; i < arguments.points; i += me.total) {
    if (arguments.by_fours) {
      cast_elements<4>(gpu, arguments, arguments.at(i, 0));
    } else {
      cast_elements<1>(gpu, arguments, arguments.at(i, 0));
    }
  }
}

}  // namespace streamcopy::kernels
