#include "staging/pool.hpp"

#include "memory/slab_pool.hpp"
#include "support/config.hpp"
#include "support/waiting.hpp"

#include <streamcopy/memory.hpp>

namespace streamcopy::detail {
namespace {

std::atomic<std::size_t> claimed_bytes{0};  // Includes slabs that are being pinned.

/// Pins within the budget, which is what bounds this cache.
struct budgeted_source {
  static constexpr bool tidied = false;

  static raw_memory obtain(std::size_t nbytes) {
    raw_memory slab;
    const auto settle = [&](std::atomic<std::size_t>* total) {
      if (slab.base == nullptr) *total -= nbytes;
    };
    const std::size_t wanted = claimed_bytes += nbytes;
    const std::unique_ptr<std::atomic<std::size_t>, decltype(settle)> claim{&claimed_bytes, settle};
    if (wanted <= configured(setting::staging_budget)) slab = allocate_host(nbytes);
    return {slab.base, slab.nbytes, slab.mapped};
  }

  static void release(const raw_memory& slab) {
    free_host(slab);
    claimed_bytes -= slab.nbytes;
  }
};

struct staging_cache final : cache {
  slab_pool<budgeted_source> pool{staging_slab_bytes};
  std::once_flag enlisted;

  staging_block take(std::size_t nbytes) {
    // The slabs exceed the budget only if it was lowered after they were pinned.
    if (pool.slabs().taken_bytes() + nbytes > configured(setting::staging_budget)) return {};
    return {pool.take(nbytes)};
  }

  staging_block grow(std::size_t nbytes) {
    std::call_once(enlisted, [this] { enlist(); });
    return {pool.grow(nbytes)};
  }

  void empty(freeing how) override { pool.shrink_to(0, how); }
};

staging_cache& staging() { return immortal<staging_cache>(); }

staging_block pageable_block(std::size_t nbytes) {
  constexpr std::align_val_t alignment{arena::alignment};
  return {{static_cast<std::byte*>(::operator new(nbytes, alignment)),
           [](std::byte* unused) { ::operator delete(unused, alignment); }},
          false};
}

}  // namespace

staging_block try_acquire_staging(guard& call, std::size_t nbytes) {
  if (call.stream().capturing()) return {allocate_pinned(nbytes)};
  if (auto block = staging().take(nbytes)) return block;
  call.collect();  // Far cheaper than pinning.
  if (auto block = staging().take(nbytes)) return block;
  return staging().grow(nbytes);
}

staging_block acquire_staging(guard& call, std::size_t nbytes, last_resort otherwise) {
  if (auto block = try_acquire_staging(call, nbytes)) return block;
  const transfer own_work = call.midpoint();
  for (backoff waiting;; waiting.pause()) {
    const bool drained = own_work.done();
    collect_all();
    if (auto block = staging().take(nbytes)) return block;
    if (drained && waiting.waited() > std::chrono::microseconds{300}) {
      own_work.wait();  // Reports a stream that has failed.
      return otherwise == last_resort::pinned ? staging_block{allocate_pinned(nbytes)}
                                              : pageable_block(nbytes);
    }
  }
}

void prepare_staging() {
  if (staging_slabs().capacity_bytes() == 0) static_cast<void>(staging().grow(0));
}

const arena& staging_slabs() { return staging().pool.slabs(); }

}  // namespace streamcopy::detail
