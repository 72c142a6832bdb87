#include "release.hpp"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace bindings {
namespace {

void clear_list(PyObject* list) {
  or_park([list] { return PyList_SetSlice(list, 0, PY_SSIZE_T_MAX, nullptr); });
}

class release_queue {
 public:
  void add(PyObject* list) {
    post([&] { lists_.push_back(list); });
  }

  void add(std::function<bool()> chore) {
    post([&] { chores_.push_back(std::move(chore)); });
  }

  void stop() {
    post([&] { stopped_ = true; });
  }

  [[nodiscard]] std::size_t pending() const noexcept { return pending_; }

  void run() {
    while (without_gil([this] { return wait(); })) {
      try {
        const sc::relaxed_capture relaxed;  // A finalizer may call CUDA.
        release();
      } catch (const std::exception&) {  // The driver hiccupped; all is still queued.
        continue;
      }
    }
  }

 private:
  template <class Change>
  void post(Change change) {
    if (sc::forked_after_use()) return;  // The lock's holder may not exist in this process.
    const std::scoped_lock lock{mutex_};
    const bool was_idle = lists_.empty() && chores_.empty();
    change();
    ++pending_;
    if (was_idle) woken_.notify_one();
  }

  bool wait() {
    std::unique_lock lock{mutex_};
    woken_.wait(lock, [&] { return stopped_ || !lists_.empty() || !chores_.empty(); });
    // Each turn takes the GIL from a thread that is copying, so let work gather.
    return !woken_.wait_for(lock, std::chrono::milliseconds{1}, [&] { return stopped_; });
  }

  void release() {
    std::unique_lock lock{mutex_};
    const auto lists = std::exchange(lists_, {});
    auto chores = std::exchange(chores_, {});
    lock.unlock();
    for (PyObject* list : lists) {
      clear_list(list);
      Py_DECREF(list);
    }
    for (auto& chore : chores) {
      if (!chore()) add(std::move(chore));
      chore = nullptr;
    }
    pending_ -= lists.size() + chores.size();
  }

  std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<PyObject*> lists_;
  std::vector<std::function<bool()>> chores_;
  std::atomic<std::size_t> pending_{0};
  bool stopped_{};
};

// Never destroyed: what is still queued at exit leaks.
release_queue& queue() {
  static auto* const instance = new release_queue;
  return *instance;
}

}  // namespace

void bundle::add(py::handle object) {
  if (!list_) {
    list_ = checked(PyList_New(0));
    PyObject_GC_UnTrack(list_.ptr());
  }
  if (PyList_Append(list_.ptr(), object.ptr()) != 0) throw python_error{};
}

void bundle::clear() const noexcept {
  if (empty()) return;
  try {
    const sc::relaxed_capture relaxed;  // A finalizer may call CUDA.
    clear_list(list_.ptr());
  } catch (const std::exception&) {  // The release thread will do it.
    return;
  }
}

sc::owner bundle::to_owner() const {
  if (!list_) return {};
  return std::shared_ptr<PyObject>{list_.inc_ref().ptr(),
                                   [](PyObject* list) { queue().add(list); }};
}

sc::owner owner_of(py::handle object) {
  bundle one;
  one.add(object);
  return one.to_owner();
}

void add_chore(std::function<bool()> chore) { queue().add(std::move(chore)); }

std::size_t releases_pending() noexcept { return queue().pending(); }

void bind_release(py::module_& module) {
  module.def("run_releases", [] { queue().run(); });
  module.def("stop_releases", [] { queue().stop(); });
}

}  // namespace bindings
