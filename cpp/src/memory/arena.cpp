#include "memory/arena.hpp"

#include <algorithm>
#include <bit>
#include <iterator>

namespace streamcopy::detail {

arena::range arena::cut(std::set<sized_range>::iterator free, std::size_t nbytes) {
  const auto [room, start] = *free;
  if (room > usual_slab_bytes_) nbytes = room;
  const auto ending = by_end_.find(start + room);
  if (nbytes == room) {
    by_size_.erase(free);
    by_end_.erase(ending);
  } else {
    auto node = by_size_.extract(free);
    node.value() = {room - nbytes, start + nbytes};
    by_size_.insert(std::move(node));
    ending->second += nbytes;
  }
  taken_bytes_.store(taken_bytes_ + nbytes, std::memory_order_relaxed);
  return {start, nbytes};
}

arena::range arena::take(std::size_t nbytes) {
  nbytes = round_up(nbytes, alignment);
  const std::scoped_lock lock{mutex_};
  if (!recent_.empty() && recent_.back().size() == nbytes) {
    const range again = recent_.back();
    recent_.pop_back();
    taken_bytes_.store(taken_bytes_ + nbytes, std::memory_order_relaxed);
    return again;
  }
  merge_recent();
  const auto tightest = by_size_.lower_bound({nbytes, nullptr});
  if (tightest == by_size_.end() || tightest->first > std::max(usual_slab_bytes_, 2 * nbytes)) {
    return {};
  }
  return cut(tightest, nbytes);
}

std::size_t arena::slab_bytes_for(std::size_t nbytes, slab_size size) const noexcept {
  if (nbytes <= usual_slab_bytes_) return usual_slab_bytes_;
  if (nbytes >= exact_from_bytes || size == slab_size::exact)
    return round_up(nbytes, huge_page_bytes);
  return round_up(nbytes, std::bit_floor(nbytes) / 16);
}

arena::range arena::add(const raw_memory& slab, std::size_t nbytes) {
  const std::scoped_lock lock{mutex_};
  slabs_.emplace(slab.base, slab);
  by_end_.emplace(slab.base + slab.nbytes, slab.base);
  const auto whole = by_size_.emplace(slab.nbytes, slab.base).first;
  capacity_bytes_ += slab.nbytes;
  return nbytes > 0 ? cut(whole, round_up(nbytes, alignment)) : range{};
}

void arena::give(range used) {
  const std::scoped_lock lock{mutex_};
  if (used.size() <= 64 * kib && recent_.size() < 1024) {
    recent_.push_back(used);
  } else {
    merge(used);
  }
  taken_bytes_.store(taken_bytes_ - used.size(), std::memory_order_relaxed);
}

void arena::merge_recent() {
  for (; !recent_.empty(); recent_.pop_back()) merge(recent_.back());
}

void arena::merge(range unused) {
  std::byte* start = unused.data();
  std::byte* end = start + unused.size();
  const raw_memory& slab = std::prev(slabs_.upper_bound(start))->second;
  decltype(by_size_)::node_type sized;
  decltype(by_end_)::node_type ending;
  const auto absorb = [&](decltype(by_end_)::iterator neighbour) {
    const auto [its_end, its_start] = *neighbour;
    start = std::min(start, its_start);
    end = std::max(end, its_end);
    sized = by_size_.extract({static_cast<std::size_t>(its_end - its_start), its_start});
    ending = by_end_.extract(neighbour);
  };
  if (const auto before = by_end_.find(start); before != by_end_.end() && start != slab.base) {
    absorb(before);
  }
  const auto after = by_end_.upper_bound(end);
  if (after != by_end_.end() && after->second == end && end != slab.base + slab.nbytes) {
    absorb(after);
  }
  const sized_range joined{static_cast<std::size_t>(end - start), start};
  if (sized) {
    sized.value() = joined;
    ending.key() = end;
    ending.mapped() = start;
    by_size_.insert(std::move(sized));
    by_end_.insert(std::move(ending));
  } else {
    by_size_.insert(joined);
    by_end_.emplace(end, start);
  }
}

raw_memory arena::slab_at(std::uintptr_t address) {
  if (capacity_bytes_ == 0) return {};
  const std::scoped_lock lock{mutex_};
  const auto after = slabs_.upper_bound(reinterpret_cast<std::byte*>(address));
  if (after == slabs_.begin()) return {};
  const raw_memory& slab = std::prev(after)->second;
  return address - address_of(slab.base) < slab.nbytes ? slab : raw_memory{};
}

std::optional<raw_memory> arena::remove_unused(bool only_mapped, const std::byte* address) {
  const std::scoped_lock lock{mutex_};
  merge_recent();
  // No slab is below the usual size, so each range from there on is a whole one.
  for (auto free = by_size_.lower_bound({usual_slab_bytes_, nullptr}); free != by_size_.end();
       ++free) {
    const raw_memory slab = slabs_.at(free->second);
    if (only_mapped && !slab.mapped) continue;
    if (address != nullptr && address_of(address) - address_of(slab.base) >= slab.nbytes) continue;
    by_size_.erase(free);
    by_end_.erase(slab.base + slab.nbytes);
    slabs_.erase(slab.base);
    capacity_bytes_ -= slab.nbytes;
    ++slabs_removed_;
    return slab;
  }
  return {};
}

bool arena::has_unused() {
  const std::scoped_lock lock{mutex_};
  merge_recent();
  return by_size_.lower_bound({usual_slab_bytes_, nullptr}) != by_size_.end();
}

std::vector<raw_memory> arena::slabs() {
  std::vector<raw_memory> all;
  const std::scoped_lock lock{mutex_};
  all.reserve(slabs_.size());
  for (const auto& [base, each] : slabs_) all.push_back(each);
  return all;
}

}  // namespace streamcopy::detail
