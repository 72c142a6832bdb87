#include "memory/arena.hpp"

#include <algorithm>
#include <bit>
#include <iterator>

namespace streamcopy::detail {

std::byte* arena::take(std::size_t nbytes) {
  nbytes = round_up(nbytes, alignment);
  const std::scoped_lock lock{mutex_};
  for (auto& [base, each] : slabs_) {
    // A small range must not keep a large slab from being reused or freed.
    if (each.largest_free < nbytes || each.nbytes > std::max(usual_slab_bytes_, 2 * nbytes))
      continue;
    std::size_t largest = 0;
    for (auto range = each.free.begin(); range != each.free.end(); ++range) {
      const auto [end, start] = *range;
      largest = std::max(largest, end - start);
      if (end - start < nbytes) continue;
      range->second += nbytes;
      if (range->second == end) each.free.erase(range);
      each.taken += nbytes;
      taken_bytes_ += nbytes;
      return base + start;
    }
    each.largest_free = largest;
  }
  return nullptr;
}

std::size_t arena::slab_bytes_for(std::size_t nbytes) const noexcept {
  if (nbytes <= usual_slab_bytes_) return usual_slab_bytes_;
  return round_up(nbytes, std::bit_floor(nbytes) / 16);  // Few sizes, so that slabs get reused.
}

void arena::add(std::byte* base, std::size_t slab_bytes, std::size_t taken_bytes) {
  slab fresh{slab_bytes, round_up(taken_bytes, alignment), slab_bytes, {}};
  if (fresh.taken < slab_bytes) fresh.free.emplace(slab_bytes, fresh.taken);
  const std::scoped_lock lock{mutex_};
  capacity_bytes_ += slab_bytes;
  taken_bytes_ += fresh.taken;
  slabs_.emplace(base, std::move(fresh));
}

void arena::give(std::byte* data, std::size_t nbytes) {
  nbytes = round_up(nbytes, alignment);
  const std::scoped_lock lock{mutex_};
  auto& [base, home] = *std::prev(slabs_.upper_bound(data));
  auto start = static_cast<std::size_t>(data - base);
  const std::size_t end = start + nbytes;
  auto before = home.free.extract(start);
  if (before) start = before.mapped();
  auto after = home.free.upper_bound(end);
  if (after != home.free.end() && after->second == end) {
    after->second = start;
  } else if (before) {
    before.key() = end;
    after = home.free.insert(after, std::move(before));
  } else {
    after = home.free.emplace_hint(after, end, start);
  }
  home.largest_free = std::max(home.largest_free, after->first - start);
  home.taken -= nbytes;
  taken_bytes_ -= nbytes;
}

std::vector<std::pair<std::byte*, std::size_t>> arena::remove_unused() {
  std::vector<std::pair<std::byte*, std::size_t>> unused;
  const std::scoped_lock lock{mutex_};
  std::erase_if(slabs_, [&](const auto& each) {
    if (each.second.taken != 0) return false;
    unused.emplace_back(each.first, each.second.nbytes);
    capacity_bytes_ -= each.second.nbytes;
    return true;
  });
  return unused;
}

}  // namespace streamcopy::detail
