#include "staging/host_copy.hpp"

#include <algorithm>
#include <cstring>

namespace streamcopy::detail {
namespace {

template <std::size_t Bytes>
void copy_items(std::byte* dst, const std::byte* src, axis along) noexcept {
  for (std::ptrdiff_t i = 0; i < static_cast<std::ptrdiff_t>(along.extent); ++i) {
    std::memcpy(dst + (i * along.dst_stride), src + (i * along.src_stride), Bytes);
  }
}

void copy_layout(layout what, cache_use how) noexcept {
  const std::span axes{what.axes};
  if (axes.size() > 1 && what.run_bytes <= 16) {  // An image's channels are too short a loop.
    const auto inner = axes.last<2>();
    if (inner[1].extent <= 4 && inner[0].extent >= 16) std::swap(inner[0], inner[1]);
  }
  const auto by_items = [&](auto copy_row) {
    for_each_point(what, axes.first(axes.size() - 1),
                   [&](std::byte* dst, const std::byte* src) { copy_row(dst, src, axes.back()); });
  };
  switch (axes.empty() ? 0 : what.run_bytes) {
    case 1: by_items(copy_items<1>); break;
    case 2: by_items(copy_items<2>); break;
    case 4: by_items(copy_items<4>); break;
    case 8: by_items(copy_items<8>); break;
    case 16: by_items(copy_items<16>); break;
    default:
      for_each_point(what, axes, [&](std::byte* dst, const std::byte* src) {
        copy_bytes(dst, src, what.run_bytes, how);
      });
      publish(how);
  }
}

}  // namespace

task_group start_host_copy(layout what, cache_use how) {
  const std::size_t share = task_bytes(what.nbytes());
  partition tasks{std::move(what), share};
  const std::size_t count = tasks.count();
  return {count,
          [tasks = std::move(tasks), how](std::size_t i) { copy_layout(tasks.part(i), how); }};
}

task_group start_host_copy(std::vector<piece> pieces, cache_use how) {
  std::vector<std::size_t> ends;  // Of each piece, were they laid end to end.
  ends.reserve(pieces.size());
  std::size_t total = 0;
  for (const auto& each : pieces) ends.push_back(total += each.nbytes);
  const std::size_t share = task_bytes(total);
  return {divide_up(total, share), [pieces = std::move(pieces), ends = std::move(ends), share,
                                    total, how](std::size_t task) {
            std::size_t at = task * share;
            const std::size_t stop = std::min(total, at + share);
            auto i = static_cast<std::size_t>(std::ranges::upper_bound(ends, at) - ends.begin());
            for (; at < stop; at = ends[i++]) {
              const std::size_t skip = pieces[i].nbytes - (ends[i] - at);
              copy_bytes(static_cast<std::byte*>(pieces[i].dst) + skip,
                         static_cast<const std::byte*>(pieces[i].src) + skip,
                         std::min(ends[i], stop) - at, how);
            }
            publish(how);
          }};
}

}  // namespace streamcopy::detail
