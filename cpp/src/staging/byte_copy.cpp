#include "staging/byte_copy.hpp"

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>

namespace streamcopy::detail {
namespace {

constexpr std::size_t line = 64;

struct narrow_stores {
  static void copy_line(std::byte* dst, const std::byte* src) noexcept {
    const auto* from = reinterpret_cast<const __m128i*>(src);
    auto* to = reinterpret_cast<__m128i*>(dst);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
  }
};

struct wide_stores {
  [[gnu::target("avx512f")]] static void copy_line(std::byte* dst, const std::byte* src) noexcept {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(dst), _mm512_loadu_si512(src));
  }
};

/// Whole lines, to an aligned destination.
template <class Stores>
void stream_lines(std::byte* dst, const std::byte* src, std::size_t nbytes) noexcept {
  // The hardware prefetches within a page, so reading four at once keeps more lines on their way.
  constexpr std::size_t page = 4 * kib;
  constexpr std::size_t group = 4 * page;
  std::size_t done = 0;
  for (; done + group <= nbytes; done += group) {
    for (std::size_t column = done; column < done + page; column += 2 * line) {
      for (std::size_t at = column; at < column + group; at += page) {
        Stores::copy_line(dst + at, src + at);
        Stores::copy_line(dst + at + line, src + at + line);
      }
    }
  }
  for (; done < nbytes; done += line) Stores::copy_line(dst + done, src + done);
}

[[gnu::target("avx512f"), gnu::flatten]] void stream_wide(std::byte* dst, const std::byte* src,
                                                          std::size_t nbytes) noexcept {
  stream_lines<wide_stores>(dst, src, nbytes);
}

void stream(std::byte* dst, const std::byte* src, std::size_t nbytes) noexcept {
  const std::size_t head = (0 - address_of(dst)) % line;
  const std::size_t body = (nbytes - head) / line * line;
  const auto lines = __builtin_cpu_supports("avx512f") ? stream_wide : stream_lines<narrow_stores>;
  std::memcpy(dst, src, head);
  lines(dst + head, src + head, body);
  std::memcpy(dst + head + body, src + head + body, nbytes - head - body);
}

/// A CPU without the instruction ignores it.
[[gnu::target("cldemote")]] void evict(const std::byte* data, std::size_t nbytes) noexcept {
  for (std::size_t at = 0; at < nbytes; at += line) _cldemote(const_cast<std::byte*>(data + at));
}

}  // namespace

void copy_bytes(std::byte* dst, const std::byte* src, std::size_t nbytes, cache_use how) noexcept {
  const bool many_lines = nbytes >= 16 * line;
  if (how.streaming_stores && many_lines) {
    stream(dst, src, nbytes);
  } else {
    std::memcpy(dst, src, nbytes);
  }
  if (how.evict_source && many_lines) evict(src, nbytes);
}

void publish(cache_use how) noexcept {
  if (how.streaming_stores) _mm_sfence();
}

}  // namespace streamcopy::detail
#else
namespace streamcopy::detail {

void copy_bytes(std::byte* dst, const std::byte* src, std::size_t nbytes, cache_use) noexcept {
  std::memcpy(dst, src, nbytes);
}

void publish(cache_use) noexcept {}

}  // namespace streamcopy::detail
#endif
