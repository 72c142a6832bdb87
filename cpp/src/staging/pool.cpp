#include "staging/pool.hpp"

#include "lifetime/background.hpp"
#include "memory/pools.hpp"
#include "support/config.hpp"
#include "support/waiting.hpp"

#include <streamcopy/memory.hpp>

namespace streamcopy::detail {
namespace {

class staging_pool {
 public:
  arena slabs{staging_slab_bytes};

  std::byte* take(std::size_t nbytes) {
    // The slabs exceed the budget only if it was lowered after they were pinned.
    if (slabs.taken_bytes() + nbytes > configured(setting::staging_budget)) return nullptr;
    return slabs.take(nbytes);
  }

  std::byte* grow(std::size_t nbytes) {
    std::byte* base = nullptr;
    const auto settle = [&](std::atomic<std::size_t>* total) {
      if (base == nullptr) *total -= staging_slab_bytes;
    };
    const std::size_t wanted = claimed_bytes_ += staging_slab_bytes;
    const std::unique_ptr<std::atomic<std::size_t>, decltype(settle)> claim{&claimed_bytes_,
                                                                            settle};
    if (wanted <= configured(setting::staging_budget)) base = pin_slab(staging_slab_bytes);
    if (base != nullptr) slabs.add(base, staging_slab_bytes, nbytes);
    return base;
  }

  void trim() { claimed_bytes_ -= unpin_unused(slabs); }

 private:
  std::atomic<std::size_t> claimed_bytes_{0};  // Includes slabs that are being pinned.
};

staging_pool& pool() { return immortal<staging_pool>(); }

staging_block lend(std::byte* data, std::size_t nbytes) {
  if (data == nullptr) return {};
  return {{data, [nbytes](std::byte* unused) { pool().slabs.give(unused, nbytes); }}};
}

staging_block pageable_block(std::size_t nbytes) {
  constexpr std::align_val_t alignment{arena::alignment};
  return {{static_cast<std::byte*>(::operator new(nbytes, alignment)),
           [](std::byte* unused) { ::operator delete(unused, alignment); }},
          false};
}

}  // namespace

staging_block try_acquire_staging(guard& call, std::size_t nbytes) {
  if (call.stream().capturing()) return {allocate_pinned(nbytes)};
  if (std::byte* data = pool().take(nbytes)) return lend(data, nbytes);
  call.collect();  // Far cheaper than pinning.
  if (std::byte* data = pool().take(nbytes)) return lend(data, nbytes);
  return lend(pool().grow(nbytes), nbytes);
}

staging_block acquire_staging(guard& call, std::size_t nbytes) {
  if (auto block = try_acquire_staging(call, nbytes)) return block;
  const transfer own_work = call.point();
  for (backoff waiting;; waiting.pause()) {
    const bool drained = own_work.done();
    collect_all();
    if (std::byte* data = pool().take(nbytes)) return lend(data, nbytes);
    if (drained && waiting.waited() > std::chrono::microseconds{300}) {
      own_work.wait();  // Reports a stream that has failed.
      return pageable_block(nbytes);
    }
  }
}

void prepare_staging() {
  if (pool().slabs.capacity_bytes() == 0) static_cast<void>(pool().grow(0));
}

void trim_staging() { pool().trim(); }

const arena& staging_slabs() { return pool().slabs; }

}  // namespace streamcopy::detail
