#pragma once

#include <streamcopy/export.hpp>
#include <streamcopy/transfer.hpp>

#include <cstddef>
#include <memory>

namespace streamcopy {

namespace detail {
class pin_set;
}

/// Pins host memory in place, for all devices. The range needs no alignment. What is pinned already
/// is left as it is, and registrations of the same bytes share them.
///
/// Unpinning waits for the GPU and holds up other threads. So if it is dropped without `close`, our
/// calls take the memory for pageable again, but it stays pinned, and `held` alive, until `trim`,
/// any `close`, or a later registration or pinned allocation finds over `pinned_cache` of such
/// memory.
class STREAMCOPY_API registration {
 public:
  registration() noexcept;

  /// `held` keeps the memory. If this throws, nothing stays pinned.
  registration(const void* data, std::size_t nbytes, owner held = {});
  registration(registration&&) noexcept;
  registration& operator=(registration&&) noexcept;
  ~registration();

  /// Waits for our calls that use the memory, and unpins it. It throws, and stays open, while a
  /// graph uses the memory or a memory wait is pending.
  void close();

  [[nodiscard]] bool closed() const noexcept;

 private:
  std::unique_ptr<detail::pin_set> pins_;
};

/// For memory that its owner is about to free, or has freed: ends every registration of it, waits
/// for our calls that use it, and unpins it. False if a graph or a memory wait kept it pinned.
[[nodiscard]] STREAMCOPY_API bool unregister(const void* data, std::size_t nbytes);

}  // namespace streamcopy
