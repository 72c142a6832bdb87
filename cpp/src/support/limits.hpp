#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

namespace streamcopy::detail {

/// The tightest CPU quota, in whole CPUs, of the control groups that `membership` names and of
/// their parents. `membership` is in the form of /proc/self/cgroup.
[[nodiscard]] std::optional<std::size_t> cpu_quota(const std::filesystem::path& membership,
                                                   const std::filesystem::path& mount);

/// The same for the bytes that they have left, counting their page cache as free.
[[nodiscard]] std::optional<std::size_t> memory_room(const std::filesystem::path& membership,
                                                     const std::filesystem::path& mount);

/// What this process can still touch, by the machine and by its control groups.
[[nodiscard]] std::size_t available_host_bytes();

/// The affinity mask, cut down to this process's quota.
[[nodiscard]] std::size_t usable_cpus();

}  // namespace streamcopy::detail
