#include "interop/movable_memory.hpp"

#include <map>

namespace bindings {
namespace {

struct watched_range {
  std::uintptr_t begin;
  py::object check;
};

/// By their ends. The GIL guards it.
using watch_table = std::multimap<std::uintptr_t, watched_range>;

}  // namespace

py::object watch_memory(std::uintptr_t address, std::size_t nbytes, py::object check) {
  using position = watch_table::iterator;
  const auto added =
      immortal<watch_table>().emplace(address + nbytes, watched_range{address, std::move(check)});
  return py::capsule{new position{added}, [](void* boxed) {
                       const std::unique_ptr<position> at{static_cast<position*>(boxed)};
                       immortal<watch_table>().extract(*at);
                     }};
}

void check_watched_memory(const void* data, std::size_t nbytes) {
  const watch_table& all = immortal<watch_table>();
  if (all.empty()) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  std::vector<py::object> checks;  // They run Python code, which may change the table.
  for (auto each = all.upper_bound(address);
       each != all.end() && each->second.begin < address + nbytes; ++each) {
    checks.push_back(each->second.check);
  }
  for (const py::object& each : checks) invoke(each);
}

}  // namespace bindings
