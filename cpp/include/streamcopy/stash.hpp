#pragma once

#include <streamcopy/copy.hpp>

#include <memory>
#include <span>

namespace streamcopy {

namespace detail {
struct stash_state;
}

enum class stash_place : std::uint8_t { host, device };

struct stash_options {
  /// Codes the exponents of each source whose `cast_as` is `bfloat16` or `float32`, with no loss.
  /// The call then waits for the stream, to learn the sizes. Without the kernels it keeps all raw.
  bool compress{};
  owner held{};  ///< These three are as in `copy_options`.
  std::span<const dependency> after{};
  bool wait_producer{true};
  stash_place on{};  ///< `device` needs `compress`, and is then restored on that device only.
};

/// The values of some views, kept in pinned memory or compressed on the device. Copies of it share
/// them, and any thread may use it. Making it cannot be captured. A `restore` can.
class STREAMCOPY_API stash {
 public:
  /// One that is closed.
  stash() = default;

  /// Reads device memory in stream order, and host memory before it returns.
  stash(std::span<const view> srcs, stream_ref stream, stash_options options = {});

  /// After this, the sources have been read.
  [[nodiscard]] transfer taken() const;

  /// Writes each source's bytes to its view in `dsts`, in row-major order, with the promises of
  /// `copy_batch`. An empty view leaves that source out. It can be done any number of times, and on
  /// any stream.
  transfer restore(std::span<const destination> dsts, stream_ref stream,
                   copy_options options = {}) const;

  /// The size of the sources, and the memory that they take until it is closed.
  [[nodiscard]] std::size_t nbytes() const noexcept;
  [[nodiscard]] std::size_t host_nbytes() const noexcept;
  [[nodiscard]] std::size_t device_nbytes() const noexcept;

  /// Waits for the copies that use its memory, and unpins that, which can wait for the GPU. If it
  /// is only dropped, a graph has used it or a memory wait is pending, the memory goes to the
  /// cache.
  void close() const;

 private:
  std::shared_ptr<detail::stash_state> state_;
};

}  // namespace streamcopy
