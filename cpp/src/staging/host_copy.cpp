#include "staging/pipeline.hpp"

#include "support/waiting.hpp"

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

/// What to add to each side's addresses.
struct shifts {
  std::uintptr_t dst{};
  std::uintptr_t src{};
};

task_group start(layout what, shifts by, cache_use how) {
  what.dst = at_offset(address_of(what.dst) + by.dst);
  what.src = at_offset(address_of(what.src) + by.src);
  const std::size_t share = task_bytes(what.nbytes());
  partition tasks{std::move(what), share};
  const std::size_t count = tasks.count();
  return {count,
          [tasks = std::move(tasks), how](std::size_t i) { copy_layout(tasks.part(i), how); }};
}

task_group start(std::span<const piece> pieces, shifts by, cache_use how) {
  std::vector<std::size_t> ends;  // Of each piece, were they laid end to end.
  ends.reserve(pieces.size());
  std::size_t total = 0;
  for (const auto& each : pieces) ends.push_back(total += each.nbytes);
  const std::size_t share = task_bytes(total);
  return {divide_up(total, share), [=, ends = std::move(ends)](std::size_t task) {
            std::size_t at = task * share;
            const std::size_t stop = std::min(total, at + share);
            auto i = static_cast<std::size_t>(std::ranges::upper_bound(ends, at) - ends.begin());
            for (; at < stop; at = ends[i++]) {
              const std::size_t skip = pieces[i].nbytes - (ends[i] - at);
              copy_bytes(at_offset(address_of(pieces[i].dst) + by.dst + skip),
                         at_offset(address_of(pieces[i].src) + by.src + skip),
                         std::min(ends[i], stop) - at, how);
            }
            publish(how);
          }};
}

task_group start(const host_rows& rows, shifts by, cache_use how) {
  const std::size_t share = divide_up(task_bytes(rows.count * rows.row_bytes), rows.row_bytes);
  return {divide_up(rows.count, share), [=](std::size_t task) {
            constexpr std::size_t ahead = 12;  // Each row is a cache miss of its own.
            const auto row_at = [&](std::size_t i) {
              const std::size_t position = rows.first + std::min(i, rows.count - 1);
              const std::uint64_t row = rows.numbers.empty() ? position : rows.numbers[position];
              return rows.data + (static_cast<std::ptrdiff_t>(row) * rows.pitch_bytes);
            };
            const bool up = by.dst != 0;
            for (std::size_t i = task * share; i < std::min(rows.count, (task + 1) * share); ++i) {
              std::byte* packed = at_offset(by.dst + by.src + (i * rows.row_bytes));
              __builtin_prefetch(row_at(i + ahead));
              __builtin_prefetch(row_at(i + ahead) + std::min<std::size_t>(rows.row_bytes - 1, 64));
              copy_bytes(up ? packed : row_at(i), up ? row_at(i) : packed, rows.row_bytes, how);
            }
            publish(how);
          }};
}

}  // namespace

task_group start_host_copy(const host_work& work, side staged, std::byte* block, cache_use how) {
  const shifts by =
      staged == side::src ? shifts{address_of(block), 0} : shifts{0, address_of(block)};
  return std::visit([&](const auto& each) { return start(each, by, how); }, work);
}

void copy_on_host(const host_work& work, std::size_t nbytes) {
  constexpr std::size_t bytes_a_look = 16 * mib;
  helpers crew{nbytes};
  interrupt_poll interrupt;
  const auto copy = [&](auto part) {
    crew.rouse();
    start(std::move(part), {}, for_host_copy(nbytes)).join();
    interrupt();
  };
  if (const auto* whole = std::get_if<layout>(&work)) {
    const partition parts{*whole, bytes_a_look};
    for (std::size_t i = 0; i < parts.count(); ++i) copy(parts.part(i));
    return;
  }
  for (std::span<const piece> left = std::get<std::vector<piece>>(work); !left.empty();) {
    std::size_t count = 0;
    for (std::size_t taken = 0; count < left.size() && taken < bytes_a_look; ++count) {
      taken += std::max<std::size_t>(left[count].nbytes, 256);
    }
    copy(left.first(count));
    left = left.subspan(count);
  }
}

}  // namespace streamcopy::detail
