#include "driver/pins.hpp"

#include "driver/allocations.hpp"
#include "driver/api.hpp"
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
std::atomic<std::uint64_t> changes{0};  // To which ranges are usable.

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

void forget(const pin& gone) {
  const std::scoped_lock lock{pins().mutex};
  boundaries -= boundaries_of(gone);
  ++changes;
  pins().by_end.erase(gone.end);
  has_pins = !pins().by_end.empty();
}

/// The entry is there meanwhile, so that no call takes the memory for other code's.
void register_entry(pin& entry) {
  try {
    const auto& call = cu().MemHostRegister;
    auto* data = reinterpret_cast<void*>(entry.begin);
    const std::size_t nbytes = entry.end - entry.begin;
    constexpr unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    CUresult code = call.raw(data, nbytes, flags);
    // Linux pins neither a read-only mapping for writing, nor a shared one of a file on disk.
    if (code == CUDA_ERROR_INVALID_VALUE || code == CUDA_ERROR_OPERATING_SYSTEM) {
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

}  // namespace

std::uintptr_t claim_pin(std::uintptr_t begin, std::uintptr_t end,
                         const std::shared_ptr<const void>& held, std::vector<pin_ptr>& claimed) {
  const device_scope scope{device_for_host_memory()};
  claimed.reserve(claimed.size() + 1);
  auto& [mutex, by_end] = pins();
  std::unique_lock lock{mutex};
  auto next = by_end.upper_bound(begin);
  for (backoff waiting; next != by_end.end() && next->second->begin <= begin;
       next = by_end.upper_bound(begin)) {
    if (next->second->usable) {
      ++claimed.emplace_back(next->second)->claims;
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
  const pin_ptr entry = by_end[end] = std::make_shared<pin>(begin, end, held);
  has_pins = true;
  boundaries += boundaries_of(*entry);
  lock.unlock();
  register_entry(*entry);
  claimed.push_back(entry);
  return end;
}

void give_up_claim(pin& claimed) noexcept {
  const std::scoped_lock lock{pins().mutex};
  --claimed.claims;
}

bool has_other_claims(const pin& claimed) {
  const std::scoped_lock lock{pins().mutex};
  return claimed.claims > 1;
}

unpinning try_to_unpin(pin& claimed, std::size_t own_claims) {
  std::unique_lock lock{pins().mutex};
  if (claimed.claims > own_claims || !claimed.usable) return unpinning::claimed_by_others;
  if (claimed.used_by_calls() || claimed.used_by_graphs()) return unpinning::in_use;
  claimed.usable = false;
  ++changes;
  lock.unlock();
  try {
    const device_scope scope{device_for_host_memory()};
    cu().MemHostUnregister(reinterpret_cast<void*>(claimed.begin));
  } catch (const std::exception&) {
    lock.lock();
    claimed.usable = true;
    ++changes;
    throw;
  }
  forget(claimed);
  return unpinning::done;
}

std::vector<pin_ptr> unclaimed_pins() {
  std::vector<pin_ptr> found;
  const std::scoped_lock lock{pins().mutex};
  for (const auto& [end, each] : pins().by_end) {
    if (each->claims == 0) found.push_back(each);
  }
  return found;
}

pinned_span use_pins(registration_uses& uses, std::uintptr_t address, std::size_t nbytes,
                     bool writes) {
  if (!has_pins.load(std::memory_order_acquire)) return {};
  const std::scoped_lock lock{pins().mutex};
  const auto& by_end = pins().by_end;
  const auto first = by_end.upper_bound(address);
  if (first == by_end.end() || first->second->begin > address) return {};
  pinned_span span{pinned_span::state::pinned, first->second->begin, first->second->begin};
  auto last = first;
  for (; span.end < address + nbytes; span.end = (last++)->first) {
    if (last == by_end.end() || last->second->begin != span.end || !last->second->usable ||
        (writes && last->second->read_only)) {
      return {pinned_span::state::unusable};
    }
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
