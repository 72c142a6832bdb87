#include "staging/byte_copy.hpp"

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace streamcopy::detail {
namespace {

constexpr std::size_t line = 64;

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

#ifdef __x86_64__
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

[[gnu::target("avx512f"), gnu::flatten]] void stream_wide(std::byte* dst, const std::byte* src,
                                                          std::size_t nbytes) noexcept {
  stream_lines<wide_stores>(dst, src, nbytes);
}

auto best_way() noexcept {
  return __builtin_cpu_supports("avx512f") ? stream_wide : stream_lines<narrow_stores>;
}

/// A CPU without the instruction ignores it.
[[gnu::target("cldemote")]] void evict(const std::byte* data, std::size_t nbytes) noexcept {
  for (std::size_t at = 0; at < nbytes; at += line) _cldemote(const_cast<std::byte*>(data + at));
}

void order_streaming_stores() noexcept { _mm_sfence(); }
#else
struct pair_stores {
  static void copy_line(std::byte* dst, const std::byte* src) noexcept {
#ifdef __aarch64__
    const auto [a, b, c, d] = vld1q_u8_x4(reinterpret_cast<const std::uint8_t*>(src)).val;
    asm volatile("stnp %q1, %q2, [%0]; stnp %q3, %q4, [%0, 32]" ::"r"(dst), "w"(a), "w"(b), "w"(c),
                 "w"(d)
                 : "memory");
#else
    std::memcpy(dst, src, line);
#endif
  }
};

auto best_way() noexcept { return stream_lines<pair_stores>; }

void evict(const std::byte*, std::size_t) noexcept {}

/// On Arm, the release that ends a task orders them like any other store.
void order_streaming_stores() noexcept {}
#endif

void stream(std::byte* dst, const std::byte* src, std::size_t nbytes) noexcept {
  const std::size_t head = (0 - address_of(dst)) % line;
  const std::size_t body = (nbytes - head) / line * line;
  std::memcpy(dst, src, head);
  best_way()(dst + head, src + head, body);
  std::memcpy(dst + head + body, src + head + body, nbytes - head - body);
}

}  // namespace

void copy_bytes(std::byte* dst, const std::byte* src, std::size_t nbytes, cache_use how) noexcept {
  const bool many_lines = nbytes >= 16 * line;
  const bool whole_lines = nbytes >= 4 * line && (address_of(dst) | nbytes) % line == 0;
  if (how.streaming_stores && (many_lines || whole_lines)) {
    stream(dst, src, nbytes);
  } else {
    std::memcpy(dst, src, nbytes);
  }
  if (how.evict_source && many_lines) evict(src, nbytes);
  if (how.evict_destination) evict(dst, nbytes);
}

void publish(cache_use how) noexcept {
  if (how.streaming_stores) order_streaming_stores();
}

}  // namespace streamcopy::detail
