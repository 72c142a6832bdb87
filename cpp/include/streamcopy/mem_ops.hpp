#pragma once

#include <streamcopy/copy.hpp>

#include <cstdint>
#include <span>
#include <variant>

namespace streamcopy {

/// An aligned 32- or 64-bit word of device or pinned memory.
struct word {
  void* address{};
  bool wide{};
  buffer_id within{};

  word(void* at, bool is_wide) noexcept : address{at}, wide{is_wide} {}
  word(std::uint32_t* at) noexcept : address{at} {}
  word(std::uint64_t* at) noexcept : address{at}, wide{true} {}
};

enum class condition : std::uint8_t {
  at_least,     ///< Cyclic: the signed difference `word - value` is not negative.
  equal,        ///< `word == value`
  bitwise_and,  ///< `(word & value) != 0`
  bitwise_nor,  ///< `~(word | value) != 0`
};

enum class reduction : std::uint8_t { add, bitwise_and, bitwise_or };
enum class barrier_scope : std::uint8_t { system, device };

struct wait_value {
  word target;
  std::uint64_t value{};
  condition until{condition::at_least};
  bool flush{};  ///< Flush remote writes once the wait is over.
};

struct write_value {
  word target;
  std::uint64_t value{};
};

struct atomic_reduction {
  word target;
  std::uint64_t value{};
  reduction op{reduction::add};
};

struct memory_barrier {
  barrier_scope scope{barrier_scope::system};
};

struct flush_remote_writes {};

using mem_op =
    std::variant<wait_value, write_value, atomic_reduction, memory_barrier, flush_remote_writes>;

struct mem_op_features {
  bool wide_values{};
  bool wait_nor{};
  bool flush{};
  bool atomic_reduction{};
};

[[nodiscard]] STREAMCOPY_API mem_op_features supported_mem_ops(int device);

/// Queues any number of operations, in order. While the stream captures they become graph nodes.
/// A bad or unsupported one throws before anything is queued.
STREAMCOPY_API transfer batch_mem_op(std::span<const mem_op> ops, stream_ref stream,
                                     owner held = {}, std::span<const dependency> after = {});

/// Orders this thread's accesses to pinned memory, as the GPU sees them. Call it between writing
/// data and raising the flag that a `wait_value` watches, and between reading a flag and the data.
STREAMCOPY_API void host_fence() noexcept;

}  // namespace streamcopy
