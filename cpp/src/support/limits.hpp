#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>

namespace streamcopy::detail {

/// The tightest CPU quota, in whole CPUs, of the control groups that `membership` names and of
/// their parents. `membership` is in the form of /proc/self/cgroup.
[[nodiscard]] std::optional<std::size_t> cpu_quota(const std::filesystem::path& membership,
                                                   const std::filesystem::path& mount);

/// The same for the bytes that they have left, counting the kernel's caches as free.
[[nodiscard]] std::optional<std::size_t> memory_room(const std::filesystem::path& membership,
                                                     const std::filesystem::path& mount);

/// What this process can still touch, by the machine and by its control groups.
[[nodiscard]] std::size_t available_host_bytes();

/// Whole huge pages, where Linux has them, that several threads have touched. A forked child shares
/// them, as it does the driver's pinned memory: private ones would all be copied by each fork. Null
/// if that much memory is not available. They are on `node`, unless that is full or the thread has
/// a NUMA policy of its own.
[[nodiscard]] std::shared_ptr<std::byte> map_touched_pages(std::size_t nbytes,
                                                           std::optional<int> node);

}  // namespace streamcopy::detail
