#pragma once

#include <streamcopy/export.hpp>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

namespace streamcopy {

namespace detail {
class context_scope;
}

struct driver_info {
  int version{};  ///< 13000 for CUDA 13.0.
  int device_count{};
  bool has_batch{};
  bool simulated{};
  std::string library;
};

/// Loads the driver on first use: `libcuda.so.1`, or what `STREAMCOPY_DRIVER` names.
[[nodiscard]] STREAMCOPY_API driver_info describe_driver();

struct device_info {
  std::string name;
  int compute_major{};
  int compute_minor{};
  int multiprocessors{};
  std::size_t free_bytes{};
  std::size_t total_bytes{};
};

[[nodiscard]] STREAMCOPY_API device_info describe_device(int device);

/// Unlike `describe_device`, this creates no context.
[[nodiscard]] STREAMCOPY_API std::string device_name(int device);

/// The device of the calling thread's context, or 0 if it has none.
[[nodiscard]] STREAMCOPY_API int current_device();

/// The device that an address is on, or nothing for host memory.
[[nodiscard]] STREAMCOPY_API std::optional<int> device_of_address(const void* address);

/// While it lives, a device's primary context is current on the calling thread.
class STREAMCOPY_API use_device {
 public:
  explicit use_device(int device);
  ~use_device();
  use_device(const use_device&) = delete;
  use_device& operator=(const use_device&) = delete;

 private:
  std::unique_ptr<detail::context_scope> scope_;
};

/// Does the slow parts of first use now: loads the kernel, pins a staging slab, starts the workers.
/// Loading waits for running GPU work. Returns why the kernel is unavailable, or an empty string.
STREAMCOPY_API std::string warm_up(std::optional<int> device = {});

[[nodiscard]] STREAMCOPY_API bool can_access_peer(int device, int peer);

/// Lets `device` reach the memory of `peer` directly. Calling either twice is harmless.
STREAMCOPY_API void enable_peer_access(int device, int peer);
STREAMCOPY_API void disable_peer_access(int device, int peer);

/// Whether this process was forked after the driver was first used. It then cannot use CUDA.
[[nodiscard]] STREAMCOPY_API bool forked_after_use() noexcept;

}  // namespace streamcopy
