#include "support/cpus.hpp"

#include "support/basics.hpp"

#include <sched.h>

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

}  // namespace

std::optional<std::size_t> cpu_quota(const fs::path& membership, const fs::path& mount) {
  std::optional<std::size_t> tightest;
  std::ifstream lines{membership};
  for (std::string id, controllers, group; std::getline(lines, id, ':') &&
                                           std::getline(lines, controllers, ':') &&
                                           std::getline(lines, group);) {
    const bool unified = controllers.empty();
    if (!unified && (',' + controllers + ',').find(",cpu,") == std::string::npos) continue;
    // Up to the root, which is also where a container that shows the host's path has its own group.
    for (fs::path below = fs::path{group}.relative_path();; below = below.parent_path()) {
      if (const auto quota = quota_of((unified ? mount : mount / "cpu") / below)) {
        tightest = std::min(*quota, tightest.value_or(*quota));
      }
      if (below.empty()) break;
    }
  }
  return tightest;
}

std::size_t usable_cpus() {
  cpu_set_t allowed;
  std::size_t count = 1;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) count = CPU_COUNT(&allowed);
  return std::min(count, cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup").value_or(count));
}

}  // namespace streamcopy::detail
