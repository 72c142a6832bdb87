#pragma once

#include <streamcopy/settings.hpp>
#include <streamcopy/stream.hpp>

#include <memory>
#include <optional>
#include <string>

// What the bindings need beside the C++ API. It may change in any release.
namespace streamcopy::detail {

class context_scope;
class relaxed_mode;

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
  std::unique_ptr<context_scope> scope_;
};

/// While it lives, the calling thread may allocate, free and wait without invalidating a capture.
class STREAMCOPY_API relaxed_capture {
 public:
  relaxed_capture();
  ~relaxed_capture();
  relaxed_capture(const relaxed_capture&) = delete;
  relaxed_capture& operator=(const relaxed_capture&) = delete;

 private:
  std::unique_ptr<relaxed_mode> mode_;
};

/// Whether this process was forked after the driver was first used. It then cannot use CUDA.
[[nodiscard]] STREAMCOPY_API bool forked_after_use() noexcept;

/// Whether the handle is that of a live `stream`.
[[nodiscard]] STREAMCOPY_API bool is_own_stream(stream_ref handle);

/// `memcpy_async`, throwing an error that names the cause.
STREAMCOPY_API void checked_memcpy_async(void* dst, const void* src, std::size_t count,
                                         stream_ref stream);

/// Whether staging would beat `cudaMemcpyAsync`: the copy is between pageable memory and the
/// stream's device, and the stream does not capture. If so, it waits for the stream, as the driver
/// would.
[[nodiscard]] STREAMCOPY_API bool wait_if_staging_gains(void* dst, const void* src,
                                                        std::size_t nbytes, stream_ref stream);

/// A buffer is dropped by recording an event on each stream that took it. That is put off if the
/// stream captures, or if another thread drops it. This records the events that were left to the
/// calling thread, and returns whether some still are. Every allocation does it too.
STREAMCOPY_API bool settle_dropped_buffers();

/// Whether any thread has such events to record.
[[nodiscard]] STREAMCOPY_API bool has_unsettled_buffers() noexcept;

/// Declares that the calling thread cannot know when the program starts a capture, so that it
/// records no event on the program's streams when it drops a buffer.
STREAMCOPY_API void declare_background_thread() noexcept;

/// Installs a function that long waits and copies call every few milliseconds, on the calling
/// thread and under no lock. It may throw to abandon the call; queued work stays guarded.
STREAMCOPY_API void set_interrupt_check(void (*check)());

/// Reads text such as `131072`, `128KiB` or `off`, and checks its range. `label` names the value
/// in the error.
[[nodiscard]] STREAMCOPY_API std::size_t parse_setting(setting which, std::string_view text,
                                                       std::string_view label);
[[nodiscard]] STREAMCOPY_API std::size_t parse_size(std::string_view text, std::string_view label);

}  // namespace streamcopy::detail
