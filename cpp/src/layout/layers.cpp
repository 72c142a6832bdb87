#include "layout/layers.hpp"

#include "layout/overlap.hpp"
#include "support/waiting.hpp"

#include <algorithm>
#include <numeric>

namespace streamcopy::detail {
namespace {

/// True for slices of one array, in any order.
bool interleave_evenly(std::span<const view> layers) {
  std::vector<std::uintptr_t> origins;
  for (const view& each : layers) {
    if (each.dimensions != layers.front().dimensions) return false;
    origins.push_back(address_of(each.data));
  }
  std::ranges::sort(origins);
  if (std::ranges::adjacent_find(origins) != origins.end()) return false;
  std::size_t step = 0;
  for (const std::uintptr_t each : origins) step = std::gcd(step, each - origins.front());
  layout whole = pair_up(layers.front(), layers.front());
  const auto stride = static_cast<std::ptrdiff_t>(step);
  whole.axes.push_back({((origins.back() - origins.front()) / step) + 1, stride, stride});
  return !self_overlap(whole);
}

}  // namespace

view without_axis(const view& whole, std::size_t axis) {
  view part = whole;
  part.dimensions.erase(part.dimensions.begin() + static_cast<std::ptrdiff_t>(axis));
  return part;
}

view slice_of(const view& whole, std::size_t axis, std::uint64_t position) {
  view part = without_axis(whole, axis);
  part.data = reinterpret_cast<void*>(
      address_of(whole.data) +
      (position * static_cast<std::uintptr_t>(whole.dimensions[axis].stride_bytes)));
  return part;
}

byte_range bounds_of(const view& memory) noexcept {
  byte_range range{address_of(memory.data), memory.run_bytes};
  for (const auto& [extent, stride] : memory.dimensions) {
    const std::size_t reach = (extent - 1) * static_cast<std::size_t>(std::abs(stride));
    range = {range.begin - (stride < 0 ? reach : 0), range.nbytes + reach};
  }
  return range;
}

void refuse_shared_layers(std::span<const view> layers, bool stacked) {
  std::vector<tagged_range> ranges;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const operand_name name{"dst", stacked ? i : operand_name::no_index};
    refuse_read_only(layers[i], name);
    if (layers[i].nbytes() == 0) return;
    if (i == 0 || layers[i].dimensions != layers[i - 1].dimensions) {
      refuse_repeated_destination(pair_up(layers[i], layers[i]), name);
    }
    ranges.push_back({bounds_of(layers[i]), i});
  }
  if (!destination_set{std::exchange(ranges, {})}.collision() || interleave_evenly(layers)) return;
  long_loop loop;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    layout runs = pair_up(layers[i], layers[i]);
    runs.arrange(side::dst);
    if (ranges.size() + (runs.nbytes() / runs.run_bytes) > most_runs_compared) {
      refuse("the layers of dst interleave in too many parts to compare; copy them one at a time");
    }
    for_each_point(runs, runs.axes, [&](std::byte* at, const std::byte*) {
      loop.step();
      ranges.push_back({{address_of(at), runs.run_bytes}, i});
    });
  }
  if (const auto pair = destination_set{std::move(ranges)}.collision()) {
    refuse("dst[", pair->first, "] (", layers[pair->first].data, ") and dst[", pair->second, "] (",
           layers[pair->second].data, ") share memory within their ", layers.front().nbytes(),
           " bytes; give each layer its own, or list it once");
  }
}

}  // namespace streamcopy::detail
