#pragma once

#include "support/basics.hpp"

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

// What keeps memory that is not in use. A thread that sleeps whenever there is nothing to do gives
// back what has been idle for about a second, as far as that stalls nobody.
namespace streamcopy::detail {

enum class freeing : std::uint8_t {
  quiet,     ///< Only what is mapped, which frees without waiting for the GPU.
  blocking,  ///< All. The caller has a `blocking_permit`.
};

/// The most that was in use lately, so that a loop's working set does not count as idle.
class recent_peak {
 public:
  void note(std::size_t in_use) noexcept {
    if (in_use > current_.load(std::memory_order_relaxed)) {
      current_.store(in_use, std::memory_order_relaxed);
    }
  }

  /// Ends a period, and returns the peak of the last two.
  std::size_t turn(std::size_t in_use) noexcept;

 private:
  std::atomic<std::size_t> current_{0};
  std::size_t previous_{};
};

/// It is never destroyed.
class cache : immovable {
 public:
  virtual ~cache() = default;

  /// Gives back all that is not in use.
  virtual void empty(freeing how) = 0;

  /// Gives back what is idle beyond its limit. Returns whether more may become so by itself.
  virtual bool tidy() { return false; }

 protected:
  /// The last step of a constructor.
  void enlist();
};

void empty_caches(freeing how);

/// Call it when memory has become idle. It calls no CUDA function, and is cheap.
void tidy_soon() noexcept;

/// Tries `allocate` until it succeeds: at once, while pending work lets go of memory, and after a
/// trim. Then it throws `out_of_memory`. `could_fit` says whether waiting is worth it.
void allocate_or_reclaim(std::size_t nbytes, const char* kind,
                         const std::function<bool()>& allocate,
                         const std::function<bool()>& could_fit);

}  // namespace streamcopy::detail
