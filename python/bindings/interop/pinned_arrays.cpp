#include "interop/pinned_arrays.hpp"

#include <pthread.h>

#include <map>
#include <mutex>

namespace bindings {
namespace {

/// It owns the memory of the pinned arrays that are alive.
struct pinned_table {
  pinned_table() {
    const auto unlock = [] { immortal<pinned_table>().mutex.unlock(); };
    pthread_atfork([] { immortal<pinned_table>().mutex.lock(); }, unlock, unlock);
  }

  std::mutex mutex;
  std::map<const void*, std::shared_ptr<std::byte>> by_end;
};

void drop_pinned_memory(void* end) {
  auto& table = immortal<pinned_table>();
  std::unique_lock lock{table.mutex};
  const auto dropped = table.by_end.extract(end);
  lock.unlock();
}

}  // namespace

py::array new_pinned_array(const array_type& type) {
  auto memory = without_gil([nbytes = type.nbytes()] { return sc::allocate_pinned(nbytes); });
  std::byte* data = memory.get();
  if (data == nullptr) return {type.dtype, type.shape};
  const py::capsule base{data + type.nbytes(), drop_pinned_memory};
  {
    auto& table = immortal<pinned_table>();
    const std::scoped_lock lock{table.mutex};
    table.by_end.emplace(data + type.nbytes(), std::move(memory));
  }
  return py::array{type.dtype, type.shape, data, base};
}

sc::owner pinned_memory_at(const void* address) {
  auto& table = immortal<pinned_table>();
  const std::scoped_lock lock{table.mutex};
  const auto found = table.by_end.upper_bound(address);
  if (found == table.by_end.end() || std::less<const void*>{}(address, found->second.get())) {
    return {};
  }
  return found->second;
}

}  // namespace bindings
