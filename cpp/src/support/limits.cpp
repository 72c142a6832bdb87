#include "support/limits.hpp"

#include "support/basics.hpp"

#include <algorithm>
#include <fstream>
#include <string>

namespace streamcopy::detail {
namespace {

namespace fs = std::filesystem;

std::optional<std::size_t> quota_of(const fs::path& group) {
  long quota_us = 0;
  long period_us = 0;
  if (!(std::ifstream{group / "cpu.max"} >> quota_us >> period_us)) {
    std::ifstream{group / "cpu.cfs_quota_us"} >> quota_us;
    std::ifstream{group / "cpu.cfs_period_us"} >> period_us;
  }
  if (quota_us <= 0 || period_us <= 0) return {};
  return divide_up(quota_us, period_us);
}

/// The number after a line's first word.
std::optional<std::size_t> entry_in(const fs::path& file, std::string_view key) {
  std::ifstream lines{file};
  std::size_t value = 0;
  for (std::string word, rest; lines >> word >> value; std::getline(lines, rest)) {
    if (word == key) return value;
  }
  return {};
}

std::optional<std::size_t> room_in(const fs::path& group) {
  std::size_t limit = 0;
  std::size_t used = 0;
  const bool unified = static_cast<bool>(std::ifstream{group / "memory.max"} >> limit);
  if (!unified && !(std::ifstream{group / "memory.limit_in_bytes"} >> limit)) return {};
  std::ifstream{group / (unified ? "memory.current" : "memory.usage_in_bytes")} >> used;
  for (const std::string cached : {"active_file", "inactive_file"}) {
    const auto nbytes = entry_in(group / "memory.stat", unified ? cached : "total_" + cached);
    used -= std::min(used, nbytes.value_or(0));
  }
  // Names and inodes, which a pass over a data set leaves by the million.
  std::size_t kernels = entry_in(group / "memory.stat", "slab_reclaimable").value_or(0);
  if (!unified) std::ifstream{group / "memory.kmem.usage_in_bytes"} >> kernels;
  used -= std::min(used, kernels);
  return limit - std::min(used, limit);
}

template <class Read>
std::optional<std::size_t> tightest_limit(const fs::path& membership, const fs::path& mount,
                                          const std::string& controller, Read read) {
  std::optional<std::size_t> tightest;
  std::ifstream lines{membership};
  for (std::string id, controllers, group; std::getline(lines, id, ':') &&
                                           std::getline(lines, controllers, ':') &&
                                           std::getline(lines, group);) {
    const bool unified = controllers.empty();
    if (!unified && (',' + controllers + ',').find(',' + controller + ',') == std::string::npos)
      continue;
    // Up to the root, which is also where a container that shows the host's path has its own group.
    for (fs::path below = fs::path{group}.relative_path();; below = below.parent_path()) {
      if (const auto limit = read((unified ? mount : mount / controller) / below)) {
        tightest = std::min(*limit, tightest.value_or(*limit));
      }
      if (below.empty()) break;
    }
  }
  return tightest;
}

}  // namespace

std::optional<std::size_t> cpu_quota(const fs::path& membership, const fs::path& mount) {
  return tightest_limit(membership, mount, "cpu", quota_of);
}

std::optional<std::size_t> memory_room(const fs::path& membership, const fs::path& mount) {
  return tightest_limit(membership, mount, "memory", room_in);
}

std::size_t available_host_bytes() {
  const auto available_kib = entry_in("/proc/meminfo", "MemAvailable:");
  return std::min(available_kib ? *available_kib * kib : SIZE_MAX,
                  memory_room("/proc/self/cgroup", "/sys/fs/cgroup").value_or(SIZE_MAX));
}

}  // namespace streamcopy::detail
