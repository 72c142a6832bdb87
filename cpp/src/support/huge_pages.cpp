#include "support/basics.hpp"
#include "support/cpus.hpp"
#include "support/limits.hpp"
#include "support/waiting.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace streamcopy::detail {
namespace {

constexpr std::size_t stripe_bytes = 16 * huge_page_bytes;
constexpr int populate_write = 23;  // Linux 5.14
constexpr int collapse = 25;        // Linux 6.1

/// It is only a wish, so a failure is ignored.
void prefer_node(std::byte* first, std::size_t nbytes, int node) noexcept {
  constexpr int preferred = 1;  // MPOL_PREFERRED
  constexpr std::size_t bits = 8 * sizeof(unsigned long);
  std::array<unsigned long, 16> nodes{};
  int own_policy = 0;
  syscall(SYS_get_mempolicy, &own_policy, nullptr, 0, nullptr, 0);
  if (own_policy != 0 || node / bits >= nodes.size()) return;
  nodes[node / bits] = 1UL << (node % bits);
  syscall(SYS_mbind, first, nbytes, preferred, nodes.data(), nodes.size() * bits, 0);
}

/// Each stripe is an object of its own, so that the threads share no lock.
bool fill_stripe(std::byte* first, std::size_t nbytes, std::optional<int> node) noexcept {
  constexpr int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED;
  if (mmap(first, nbytes, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) return false;
  if (node) prefer_node(first, nbytes, *node);
  const auto touch_every = [&](std::size_t step) {
    for (std::size_t at = 0; at < nbytes; at += step)
      static_cast<volatile std::byte*>(first)[at] = {};
  };
  // Most systems give shared memory a huge page only in exchange for a small one.
  madvise(first, nbytes, MADV_HUGEPAGE);
  touch_every(huge_page_bytes);
  madvise(first, nbytes, collapse);
  if (madvise(first, nbytes, populate_write) != 0) touch_every(getpagesize());
  return true;
}

}  // namespace

std::shared_ptr<std::byte> map_touched_pages(std::size_t nbytes, std::optional<int> node) {
  if (nbytes > available_host_bytes()) return {};  // Touching would wake the out-of-memory killer.
  const std::size_t reach = nbytes + huge_page_bytes;
  void* reserved =
      mmap(nullptr, reach, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved == MAP_FAILED) return {};
  void* aligned = reserved;
  std::size_t room = reach;
  std::shared_ptr<std::byte> pages{
      static_cast<std::byte*>(std::align(huge_page_bytes, nbytes, aligned, room)),
      [reserved, reach](std::byte*) { munmap(reserved, reach); }};

  std::atomic<std::size_t> next{0};
  std::atomic<bool> failed{false};
  const auto fill_next = [&] {
    const std::size_t at = next.fetch_add(stripe_bytes);
    if (at >= nbytes || failed) return false;
    if (!fill_stripe(pages.get() + at, std::min(stripe_bytes, nbytes - at), node)) failed = true;
    return true;
  };
  const cpu_set_t cpus = process_cpus();
  std::vector<std::jthread> others;
  for (std::size_t i = std::min<std::size_t>(usable_cpus(), 16); i > 1; --i) {
    try {
      others.emplace_back([&](const std::stop_token& interrupted) {
        sched_setaffinity(0, sizeof cpus, &cpus);
        while (!interrupted.stop_requested() && fill_next()) continue;
      });
    } catch (const std::system_error&) {  // Out of threads: the caller does more of the work.
      break;
    }
  }
  for (interrupt_poll interrupt; fill_next();) interrupt();
  others.clear();
  return failed ? nullptr : pages;
}

}  // namespace streamcopy::detail
