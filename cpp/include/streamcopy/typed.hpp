#pragma once

#include <streamcopy/copy.hpp>

#include <memory>
#include <ranges>
#include <span>
#include <type_traits>
#include <utility>

namespace streamcopy {

template <class T>
concept bitwise_copyable = std::is_trivially_copyable_v<T>;

/// Copies `count` elements.
template <bitwise_copyable T>
transfer copy_n(T* dst, const T* src, std::size_t count, stream_ref stream,
                copy_options options = {}) {
  return copy(dst, src, count * sizeof(T), stream, std::move(options));
}

/// Copies a contiguous range, which it borrows: a temporary container does not compile.
template <bitwise_copyable T, std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range> && std::same_as<std::ranges::range_value_t<Range>, T>
transfer copy_from(T* dst, Range&& src, stream_ref stream, copy_options options = {}) {
  return copy_n<T>(dst, std::ranges::data(src), std::ranges::size(src), stream, std::move(options));
}

/// Writes one value, taken before the call returns: a temporary or a loop variable is safe.
template <bitwise_copyable T>
transfer set_value_async(T* dst, std::type_identity_t<T> value, stream_ref stream) {
  return copy_n<T>(dst, std::addressof(value), 1, stream, {.read = read_mode::now});
}

/// Writes one borrowed value. A graph reads it at every launch, so a temporary does not compile.
template <bitwise_copyable T>
transfer copy_value_async(T* dst, const std::type_identity_t<T>& value, stream_ref stream) {
  return copy_n<T>(dst, std::addressof(value), 1, stream);
}
template <bitwise_copyable T>
transfer copy_value_async(T*, const std::type_identity_t<T>&&, stream_ref) = delete;

}  // namespace streamcopy
