#include "support/cpus.hpp"

#include "support/limits.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <vector>

namespace streamcopy::detail {
namespace {

/// Wheels rename their copies, as in `libgomp-a34b3233.so.1`.
std::vector<std::string> loaded_openmp_runtimes() {
  std::vector<std::string> paths;
  const auto note = [](dl_phdr_info* library, std::size_t, void* found) {
    const std::string name = std::filesystem::path{library->dlpi_name}.filename();
    const std::string stem = name.substr(0, name.find_first_of("-."));
    if (stem == "libgomp" || stem == "libomp" || stem == "libiomp5") {
      static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
    }
    return 0;
  };
  dl_iterate_phdr(note, &paths);
  return paths;
}

/// A runtime that binds threads takes its places from the affinity that the process had before.
void add_places(const std::string& runtime, cpu_set_t& cpus) {
  void* library = dlopen(runtime.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return;
  auto* count = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_places"));
  auto* size_of = reinterpret_cast<int (*)(int)>(dlsym(library, "omp_get_place_num_procs"));
  auto* list = reinterpret_cast<void (*)(int, int*)>(dlsym(library, "omp_get_place_proc_ids"));
  for (int place = 0; count && size_of && list && place < count(); ++place) {
    std::vector<int> members(size_of(place));
    list(place, members.data());
    for (const int each : members) CPU_SET(each, &cpus);
  }
  dlclose(library);
}

}  // namespace

cpu_set_t process_cpus() {
  cpu_set_t cpus{};
  cpu_set_t main_threads{};
  sched_getaffinity(0, sizeof cpus, &cpus);
  sched_getaffinity(getpid(), sizeof main_threads, &main_threads);
  CPU_OR(&cpus, &cpus, &main_threads);
  // Asking a runtime may start it, so none is asked unless binding was requested.
  constexpr std::array variables{"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY",
                                 "KMP_AFFINITY"};
  if (std::ranges::any_of(variables, [](const char* each) { return std::getenv(each); })) {
    for (const std::string& each : loaded_openmp_runtimes()) add_places(each, cpus);
  }
  return cpus;
}

std::size_t usable_cpus() {
  const cpu_set_t cpus = process_cpus();
  const std::size_t count = std::max(CPU_COUNT(&cpus), 1);
  return std::min(count, cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup").value_or(count));
}

void ask_for_short_slices() noexcept {
  struct {  // The kernel's `sched_attr`, which glibc declares only from 2.41.
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::int32_t nice;
    std::uint32_t priority;
    std::uint64_t runtime_ns, deadline_ns, period_ns;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  if (attributes.policy != SCHED_OTHER) return;
  attributes.runtime_ns = 1'000'000;  // Below the default, and longer than most calls.
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace streamcopy::detail
