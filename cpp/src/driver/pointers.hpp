#pragma once

#include <streamcopy/stream.hpp>

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <map>
#include <optional>

namespace streamcopy::detail {

enum class memory_kind : std::uint8_t { pageable, pinned, device, managed };

constexpr bool on_host(memory_kind kind) noexcept { return kind <= memory_kind::pinned; }

struct memory_facts {
  memory_kind kind{};
  int device{};
  std::uintptr_t begin{};  ///< The allocation that the facts hold for; empty if pageable.
  std::uintptr_t end{};
  bool mapped{};                   ///< Whether it has a device address,
  std::uintptr_t device_offset{};  ///< and what to add to get it.
  bool partly_pinned{};            ///< Counts as pageable, but the driver refuses to copy it.

  [[nodiscard]] bool covers(std::uintptr_t address, std::size_t nbytes) const noexcept {
    return address >= begin && address < end && nbytes <= end - address;
  }
  /// Whether a kernel on a device can address it. Peer access is not relied on.
  [[nodiscard]] bool reachable_from(int gpu) const noexcept {
    return mapped && (kind != memory_kind::device || device == gpu);
  }
};

inline constexpr memory_facts pageable_memory{};
inline constexpr memory_facts own_pinned_memory{.kind = memory_kind::pinned, .mapped = true};

constexpr memory_facts own_device_memory(int device) noexcept {
  return {.kind = memory_kind::device, .device = device, .mapped = true};
}

/// Names an operand in an error: `dst`, or `srcs[3]`.
struct operand_name {
  static constexpr std::size_t no_index = SIZE_MAX;

  const char* base;
  std::size_t index{no_index};
};
std::ostream& operator<<(std::ostream& out, const operand_name& name);

/// What the driver knows of a range. Throws for a null address, for a range that runs off device
/// memory, and for pageable memory that was said to be `on_device`.
[[nodiscard]] memory_facts inspect(std::uintptr_t address, std::size_t nbytes, operand_name name,
                                   bool on_device = false);

/// `inspect` for many ranges, asking the driver once an allocation. Ranges of one allocation get
/// the same object, which lives as long as the cache.
class memory_cache {
 public:
  [[nodiscard]] const memory_facts& inspect(std::uintptr_t address, std::size_t nbytes,
                                            const operand_name& name, bool on_device = false) {
    if (!last_->covers(address, nbytes)) last_ = &find(address, nbytes, name, on_device);
    return *last_;
  }

 private:
  const memory_facts& find(std::uintptr_t address, std::size_t nbytes, operand_name name,
                           bool on_device);

  std::map<std::uintptr_t, memory_facts> known_;  // By the end of the allocation.
  const memory_facts* last_{&pageable_memory};
};

/// The device whose default stream is meant, where there is a choice: that of `dst`, else `src`.
[[nodiscard]] std::optional<int> implied_device(stream_ref stream, const void* dst,
                                                const void* src);

[[nodiscard]] bool in_stream_ordered_pool(std::uintptr_t address);

}  // namespace streamcopy::detail
