#include "driver/pins.hpp"

#include "driver/allocations.hpp"
#include "driver/api.hpp"
#include "driver/devices.hpp"
#include "driver/pointers.hpp"
#include "support/waiting.hpp"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

namespace streamcopy::detail {
namespace {

std::atomic<bool> has_pins{false};
std::atomic<std::size_t> boundaries{0};
std::atomic<std::uint64_t> changes{0};
std::atomic<std::size_t> programs_total{0};
std::atomic<std::size_t> unclaimed_total{0};

struct pin_table {
  std::mutex mutex;
  std::map<std::uintptr_t, pin_ptr> by_end;
};

pin_table& pins() { return immortal<pin_table>(); }

/// Under the lock.
std::size_t boundaries_of(const pin& entry) {
  const auto& by_end = pins().by_end;
  const auto next = by_end.upper_bound(entry.end);
  return by_end.count(entry.begin) +
         (next != by_end.end() && next->second->begin == entry.end ? 1 : 0);
}

/// Under the lock. Runs `change` on an entry's claims.
void change_claims(pin& entry, const auto& change) {
  const bool was_claimed = !entry.claims.empty();
  change(entry.claims);
  if (was_claimed && entry.claims.empty()) unclaimed_total += entry.nbytes();
  if (!was_claimed && !entry.claims.empty()) unclaimed_total -= entry.nbytes();
  ++changes;
}

/// Under the lock. The stretch of claimed bytes that has `address`, or else an empty one.
byte_span claimed_around(const pin& entry, std::uintptr_t address) {
  byte_span joined;
  for (const byte_span& each : entry.claims) {
    if (joined.end >= entry.end || each.begin > std::max(joined.end, address)) break;
    if (each.begin > joined.end) joined.begin = each.begin;
    joined.end = std::max(joined.end, each.end);
  }
  if (joined.end <= address) return {};
  return {std::max(joined.begin, entry.begin), std::min(joined.end, entry.end)};
}

void forget(const pin& gone) {
  const std::scoped_lock lock{pins().mutex};
  boundaries -= boundaries_of(gone);
  if (gone.claims.empty()) unclaimed_total -= gone.nbytes();
  if (gone.purpose == pinned_for::program) programs_total -= gone.nbytes();
  ++changes;
  pins().by_end.erase(gone.end);
  has_pins = !pins().by_end.empty();
}

/// The entry is there meanwhile, so that no call takes the memory for other code's.
void register_entry(pin& entry) {
  try {
    const auto& call = cu().MemHostRegister;
    auto* data = reinterpret_cast<void*>(entry.begin);
    const std::size_t nbytes = entry.nbytes();
    constexpr unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    CUresult code = call.raw(data, nbytes, flags);
    // Linux pins neither a read-only mapping for writing, nor a shared one of a file on disk.
    const bool unwritable = code == CUDA_ERROR_INVALID_VALUE || code == CUDA_ERROR_OPERATING_SYSTEM;
    if (unwritable && !traits_of(current_device()).registers_read_only) {
      fail(code, call.name,
           message("cannot pin the ", nbytes, " bytes at ", data, " for writing, and this device ",
                   "pins nothing for reading only; leave them pageable"));
    }
    if (unwritable) {
      entry.read_only = true;
      code = call.raw(data, nbytes, flags | CU_MEMHOSTREGISTER_READ_ONLY);
    }
    if (code == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) {
      refuse("other code has pinned some of the ", nbytes, " bytes at ", data,
             "; register the parts on either side of it");
    }
    if (code != CUDA_SUCCESS) {
      fail(code, call.name, message("cannot pin the ", nbytes, " bytes at ", data));
    }
  } catch (...) {
    forget(entry);
    throw;
  }
  const std::scoped_lock lock{pins().mutex};
  entry.usable = true;
  ++changes;
}

/// Under the lock.
void for_each_pin(byte_span within, const auto& visit) {
  const auto& by_end = pins().by_end;
  for (auto each = by_end.upper_bound(within.begin);
       each != by_end.end() && each->second->begin < within.end; ++each) {
    visit(each->second);
  }
}

}  // namespace

std::uintptr_t claim_pin(byte_span next_part, const pin_request& asked,
                         std::vector<pin_ptr>& claimed) {
  auto [begin, end] = next_part;
  const device_scope scope{device_for_host_memory()};
  claimed.reserve(claimed.size() + 1);
  auto& [mutex, by_end] = pins();
  std::unique_lock lock{mutex};
  auto next = by_end.upper_bound(begin);
  for (backoff waiting; next != by_end.end() && next->second->begin <= begin;
       next = by_end.upper_bound(begin)) {
    pin& found = *next->second;
    if (found.usable && found.freed) {
      refuse("memory that was freed is still pinned at ", at_offset(begin), ", since a graph or ",
             "a memory wait used it; call trim() once that has ended");
    }
    if (found.usable) {
      change_claims(found, [&](auto& claims) { claims.insert(asked.whole); });
      claimed.push_back(next->second);
      return next->first;
    }
    lock.unlock();  // Another thread is pinning or unpinning it.
    waiting.pause();
    lock.lock();
  }
  if (next != by_end.end()) end = std::min(end, next->second->begin);
  const memory_facts first = look_up(begin);
  if (first.kind == memory_kind::pinned) return std::max(first.end, begin + 1);
  if (first.kind != memory_kind::pageable) refuse("buffer is in device memory; pass host memory");
  if (const memory_facts last = look_up(end - 1); last.begin > begin) end = last.begin;
  const pin_ptr entry = by_end[end] = std::make_shared<pin>(begin, end, asked.held, asked.purpose);
  entry->claims.insert(asked.whole);
  if (asked.purpose == pinned_for::program) programs_total += entry->nbytes();
  has_pins = true;
  ++changes;
  boundaries += boundaries_of(*entry);
  lock.unlock();
  register_entry(*entry);
  claimed.push_back(entry);
  return end;
}

void give_up_claim(pin& claimed, byte_span whole) noexcept {
  const std::scoped_lock lock{pins().mutex};
  change_claims(claimed, [&](auto& claims) { claims.extract(whole); });
}

void mark_as_freed(byte_span range) {
  const std::scoped_lock lock{pins().mutex};
  for_each_pin(range, [](const pin_ptr& each) {
    if (each->purpose != pinned_for::program) return;
    each->freed = true;
    change_claims(*each, [](auto& claims) { claims.clear(); });
  });
}

bool is_claimed(const pin& entry) {
  const std::scoped_lock lock{pins().mutex};
  return !entry.claims.empty();
}

bool has_other_claims(const pin& claimed) {
  const std::scoped_lock lock{pins().mutex};
  return claimed.claims.size() > 1;
}

bool try_to_unpin(pin& entry) {
  std::unique_lock lock{pins().mutex};
  if (!entry.claims.empty() || !entry.usable || entry.used_by_calls() || entry.used_by_graphs()) {
    return false;
  }
  entry.usable = false;
  ++changes;
  lock.unlock();
  try {
    const device_scope scope{device_for_host_memory()};
    cu().MemHostUnregister(reinterpret_cast<void*>(entry.begin));
  } catch (const std::exception&) {
    lock.lock();
    entry.usable = true;
    ++changes;
    throw;
  }
  forget(entry);
  return true;
}

std::vector<pin_ptr> unclaimed_pins(byte_span within) {
  std::vector<pin_ptr> found;
  if (unclaimed_total == 0) return found;
  const std::scoped_lock lock{pins().mutex};
  for_each_pin(within, [&](const pin_ptr& each) {
    if (each->claims.empty()) found.push_back(each);
  });
  return found;
}

std::size_t unclaimed_bytes() noexcept { return unclaimed_total; }
std::size_t registered_bytes() noexcept { return programs_total; }
std::uint64_t pin_changes() noexcept { return changes; }

pinned_span use_pins(registration_uses& uses, std::uintptr_t address, std::size_t nbytes,
                     bool writes) {
  if (!has_pins.load(std::memory_order_acquire)) return {};
  const std::scoped_lock lock{pins().mutex};
  const auto& by_end = pins().by_end;
  const auto first = by_end.upper_bound(address);
  if (first == by_end.end() || first->second->begin > address) return {};
  pinned_span span{pinned_span::state::pinned, address, address};
  auto last = first;
  for (; span.end < address + nbytes; ++last) {
    if (last == by_end.end()) return {pinned_span::state::unusable};
    const pin& entry = *last->second;
    // A graph treats pageable memory in the same way, but the pin must outlast it.
    const byte_span part =
        uses.for_graph ? byte_span{entry.begin, entry.end} : claimed_around(entry, span.end);
    if (entry.begin > span.end || part.end <= span.end || !entry.usable || entry.freed ||
        (writes && entry.read_only)) {
      return {pinned_span::state::unusable};
    }
    span.begin = std::min(span.begin, part.begin);
    span.end = part.end;
  }
  span.has_boundaries = std::next(first) != last;
  uses.crosses_boundaries = uses.crosses_boundaries || span.has_boundaries;
  for (auto each = first; each != last; ++each) {
    const owner& token = uses.for_graph ? each->second->graph_token : each->second->call_token;
    if (uses.tokens.empty() || uses.tokens.back() != token) uses.tokens.push_back(token);
  }
  return span;
}

remembered_pins::remembered_pins() noexcept : changes_{changes} {}

void remembered_pins::remember(const registration_uses& uses) {
  crosses_boundaries_ = uses.crosses_boundaries;
  tokens_.assign(uses.tokens.begin(), uses.tokens.end());
}

bool remembered_pins::use_again(registration_uses& uses) const {
  if (tokens_.empty()) return changes == changes_;
  const std::scoped_lock lock{pins().mutex};
  if (changes != changes_) return false;
  uses.crosses_boundaries = crosses_boundaries_;
  for (const auto& each : tokens_) uses.tokens.push_back(each.lock());
  return true;
}

bool any_registration_boundaries() noexcept { return boundaries > 0; }

std::size_t bytes_before_boundary(const void* data, std::size_t nbytes) {
  const std::uintptr_t address = address_of(data);
  const std::scoped_lock lock{pins().mutex};
  const auto found = pins().by_end.upper_bound(address);
  if (found == pins().by_end.end() || found->second->begin > address) return nbytes;
  return std::min(nbytes, found->first - address);
}

}  // namespace streamcopy::detail
