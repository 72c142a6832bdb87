#include "routing/strided.hpp"

#include "pieces/kernel.hpp"
#include "routing/submit.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <ranges>

namespace streamcopy::detail {
namespace {

constexpr std::size_t few_calls = 8;
constexpr std::size_t most_calls = 16384;
constexpr std::ptrdiff_t largest_pitch = std::numeric_limits<std::int32_t>::max();

/// A layout as one 2D or 3D copy for each point of the axes that are left.
struct boxes {
  axis rows{1, 0, 0};
  axis slices{1, 0, 0};
  std::vector<axis> looped;

  explicit boxes(const layout& what) : looped{what.axes} {
    const auto take_longest = [&](axis& into, auto fits) {
      auto best = looped.end();
      for (auto each = looped.begin(); each != looped.end(); ++each) {
        if (fits(*each) && (best == looped.end() || each->extent > best->extent)) best = each;
      }
      if (best == looped.end()) return false;
      into = *best;
      looped.erase(best);
      return true;
    };
    const auto is_pitch = [&](std::ptrdiff_t stride) {
      return stride >= static_cast<std::ptrdiff_t>(what.run_bytes) && stride <= largest_pitch;
    };
    const auto spans_rows = [&](std::ptrdiff_t stride, std::ptrdiff_t pitch) {
      return stride % pitch == 0 && stride / pitch >= static_cast<std::ptrdiff_t>(rows.extent);
    };
    const auto fits_rows = [&](const axis& each) {
      return is_pitch(each.dst_stride) && is_pitch(each.src_stride);
    };
    const auto fits_slices = [&](const axis& each) {
      return spans_rows(each.dst_stride, rows.dst_stride) &&
             spans_rows(each.src_stride, rows.src_stride);
    };
    if (!take_longest(rows, fits_rows) || take_longest(slices, fits_slices)) return;
    // The longest axis has none outside it that fits, but it may itself fit outside another.
    for (auto inner = looped.begin(); inner != looped.end(); ++inner) {
      std::swap(rows, *inner);
      if (fits_rows(rows) && fits_slices(*inner)) {
        slices = *inner;
        looped.erase(inner);
        return;
      }
      std::swap(rows, *inner);
    }
  }

  [[nodiscard]] std::size_t calls() const noexcept {
    std::size_t total = 1;
    for (const auto& each : looped) total *= each.extent;
    return total;
  }
};

void queue_boxes(const layout& what, const memory_facts& to, const memory_facts& from,
                 const stream_scope& stream) {
  const boxes shape{what};
  const auto type_of = [](const memory_facts& facts) {
    return on_host(facts.kind) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_UNIFIED;
  };
  const auto height = [&](std::ptrdiff_t slice_stride, std::ptrdiff_t pitch) {
    return shape.slices.extent > 1 ? static_cast<std::size_t>(slice_stride / pitch)
                                   : shape.rows.extent;
  };
  CUDA_MEMCPY3D box{.srcMemoryType = type_of(from), .dstMemoryType = type_of(to)};
  box.WidthInBytes = what.run_bytes;
  box.Height = shape.rows.extent;
  box.Depth = shape.slices.extent;
  box.dstPitch = static_cast<std::size_t>(shape.rows.dst_stride);
  box.srcPitch = static_cast<std::size_t>(shape.rows.src_stride);
  box.dstHeight = height(shape.slices.dst_stride, shape.rows.dst_stride);
  box.srcHeight = height(shape.slices.src_stride, shape.rows.src_stride);
  for_each_point(what, shape.looped, [&](std::byte* dst, const std::byte* src) {
    if (box.Height * box.Depth == 1) {
      submit({dst, src, what.run_bytes}, stream);
      return;
    }
    box.dstHost = dst;
    box.srcHost = src;
    box.dstDevice = address_of(dst);
    box.srcDevice = address_of(src);
    cu().Memcpy3DAsync(&box, stream.handle());
  });
}

bool kernel_serves(const layout& what, const memory_facts& dst, const memory_facts& src,
                   const stream_scope& stream) {
  const int device = stream.device();
  return what.axes.size() < kernels::most_axes && dst.reachable_from(device) &&
         src.reachable_from(device);
}

void queue_kernel(const layout& what, const memory_facts& dst, const memory_facts& src,
                  const stream_scope& stream) {
  kernels::strided_arguments arguments{};
  arguments.dst = address_of(what.dst) + dst.device_offset;
  arguments.src = address_of(what.src) + src.device_offset;
  kernels::u64 bits = arguments.dst | arguments.src | what.run_bytes | 16U;
  for (const auto& each : what.axes)
    bits |= static_cast<kernels::u64>(each.dst_stride | each.src_stride);
  const auto unit = static_cast<unsigned>(bits & (0 - bits));
  const auto add = [&](const axis& along) {
    arguments.extent[arguments.axes] = along.extent;
    arguments.dst_stride[arguments.axes] = along.dst_stride;
    arguments.src_stride[arguments.axes++] = along.src_stride;
  };
  if (what.run_bytes > unit) add({what.run_bytes / unit, unit, unit});
  std::ranges::for_each(std::views::reverse(what.axes), add);
  arguments.unit_bytes = unit;
  arguments.units = what.nbytes() / unit;
  launch(kernel_name::strided, &arguments, arguments.units, on_host(dst.kind) || on_host(src.kind),
         stream);
}

}  // namespace

direct_route choose_direct_route(const layout& what, const memory_facts& dst,
                                 const memory_facts& src, const stream_scope& stream) {
  if (what.contiguous()) return {plan_contiguous(what.run_bytes, stream.facts())};
  const boxes shape{what};
  const std::size_t calls = shape.calls();
  if (calls > few_calls && kernel_serves(what, dst, src, stream)) {
    const auto urgency = calls > most_calls ? load_when::needed : load_when::idle;
    if (why_no_kernel(stream, urgency) == nullptr) {
      return {{.api = api::kernel, .reason = "the layout would take many 2D copies"}};
    }
  }
  const plan summary = shape.rows.extent == 1 ? plan_contiguous(what.run_bytes, stream.facts())
                                              : plan{.api = api::memcpy_async,
                                                     .reason = "a view takes 2D or 3D copies"};
  return {summary, calls <= most_calls, calls};
}

void queue_direct(const layout& what, const memory_facts& dst, const memory_facts& src, api chosen,
                  const stream_scope& stream) {
  if (what.contiguous()) {
    submit({what.dst, what.src, what.run_bytes}, stream);
  } else if (chosen == api::kernel && kernel_serves(what, dst, src, stream)) {
    queue_kernel(what, dst, src, stream);
  } else {
    queue_boxes(what, dst, src, stream);
  }
}

}  // namespace streamcopy::detail
