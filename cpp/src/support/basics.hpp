#pragma once

#include <cstddef>
#include <cstdint>

namespace streamcopy::detail {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;

constexpr std::size_t divide_up(std::size_t value, std::size_t step) noexcept {
  return (value / step) + (value % step != 0 ? 1 : 0);
}

constexpr std::size_t round_up(std::size_t value, std::size_t step) noexcept {
  return divide_up(value, step) * step;
}

inline std::uintptr_t address_of(const void* pointer) noexcept {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

/// An address, or an offset that stands in for one, as a pointer.
inline std::byte* at_offset(std::uintptr_t offset) noexcept {
  return reinterpret_cast<std::byte*>(offset);
}

/// The one instance of a type. It is never destroyed: background threads, daemon threads and the
/// driver's callbacks can all outlive static destructors.
template <class T>
T& immortal() {
  static T* const instance = new T;
  return *instance;
}

struct immovable {
  immovable() = default;
  immovable(const immovable&) = delete;
  immovable& operator=(const immovable&) = delete;
};

}  // namespace streamcopy::detail
