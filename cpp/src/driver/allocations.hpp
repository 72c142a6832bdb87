#pragma once

#include "driver/context.hpp"

#include <cstddef>

struct CUmemPoolHandle_st;

// Memory from the driver. What allocates returns a null address if there is none to be had.
namespace streamcopy::detail {

struct raw_memory {
  std::byte* base{};
  std::size_t nbytes{};
  /// Made by the virtual memory calls, and so freed at once. Freeing any other waits for running
  /// GPU work and holds up other threads, so it needs a `blocking_permit`.
  bool mapped{};
};

/// Whose primary context pins, since pinned memory dies with the context that it came from. A
/// thread with none borrows one that exists, instead of making one on device 0.
[[nodiscard]] int device_for_host_memory();

/// Pinned for all devices.
[[nodiscard]] raw_memory allocate_host(std::size_t nbytes);

/// The same, but mapped where the driver can. It may be larger than asked for.
[[nodiscard]] raw_memory map_host(std::size_t nbytes);
void free_host(const raw_memory& memory);

/// Mapped where the driver can. It may be larger than asked for.
[[nodiscard]] raw_memory map_device(std::size_t nbytes, int device);
void free_device(const raw_memory& memory, int device);

/// Mapped memory and pools ignore the contexts' peer access.
void set_access(const raw_memory& memory, int device, bool allowed);

/// Waits for all that a device's streams have queued, destroyed ones too. It needs a
/// `blocking_permit`, and ends any capture on the device, as every such call of the driver's does.
void drain_device(int device);

/// A stream-ordered pool that keeps its memory until it is trimmed. It is never destroyed.
class driver_pool : immovable {
 public:
  explicit driver_pool(int device);

  [[nodiscard]] std::byte* allocate(std::size_t nbytes, stream_handle stream);

  /// No stream may need the memory any more. It waits for nothing.
  void free(std::byte* data);

  [[nodiscard]] std::size_t reserved_bytes();

  /// Other threads' work on the GPU pauses meanwhile, for about 1.5 ms a GiB.
  void trim_to(std::size_t keep_bytes);

  void set_access(int device, bool allowed);

 private:
  int device_;
  CUmemPoolHandle_st* handle_{};
};

}  // namespace streamcopy::detail
