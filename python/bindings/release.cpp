#include "release.hpp"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace bindings {
namespace {

thread_local bool is_release_thread = false;

void clear_list(PyObject* list) {
  or_park([list] { return PyList_SetSlice(list, 0, PY_SSIZE_T_MAX, nullptr); });
}

/// Drops items from the end for as long as that is harmless. Returns whether the list is empty.
bool drop_harmless_items(PyObject* list, harmless_test harmless) noexcept {
  for (Py_ssize_t size = PyList_GET_SIZE(list); size > 0; --size) {
    PyObject* item = PyList_GET_ITEM(list, size - 1);
    if (Py_REFCNT(item) == 1 && !harmless(item)) return false;
    Py_SET_SIZE(list, size - 1);
    Py_DECREF(item);
  }
  return true;
}

class release_queue {
 public:
  void add(PyObject* list) {
    post([&] {
      fresh_.push_back(list);
      has_fresh_.store(true, std::memory_order_relaxed);
    });
  }

  void add(std::function<bool()> chore) {
    post([&] { chores_.push_back(std::move(chore)); });
  }

  void stop() {
    post([&] { stopped_ = true; });
  }

  [[nodiscard]] std::size_t pending() const noexcept { return pending_; }

  void sweep(harmless_test harmless) {
    if (!has_fresh_.load(std::memory_order_relaxed)) return;
    {
      const std::scoped_lock lock{mutex_};
      has_fresh_.store(false, std::memory_order_relaxed);
      sweeping_.swap(fresh_);
      ++sweeps_;
    }
    pending_ -= std::erase_if(sweeping_, [&](PyObject* list) {
      const bool emptied = drop_harmless_items(list, harmless);
      if (emptied) Py_DECREF(list);
      return emptied;
    });
    if (sweeping_.empty()) return;
    const std::scoped_lock lock{mutex_};
    left_over_.insert(left_over_.end(), sweeping_.begin(), sweeping_.end());
    sweeping_.clear();
    wake();
  }

  void run() {
    is_release_thread = true;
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
    change();
    ++pending_;
    wake();
  }

  void wake() {
    if (std::exchange(asleep_, false)) woken_.notify_one();
  }

  /// Each turn takes the GIL from a thread that is copying, so it lets work gather, and leaves to
  /// `sweep` what that can do.
  bool wait() {
    std::unique_lock lock{mutex_};
    const auto needed = [&] { return !left_over_.empty() || !chores_.empty(); };
    for (bool swept = false; !stopped_;) {
      asleep_ = !swept && fresh_.empty() && !needed();
      woken_.wait(lock, [&] { return !asleep_; });
      const std::size_t before = sweeps_;
      if (woken_.wait_for(lock, std::chrono::milliseconds{1}, [&] { return stopped_; })) break;
      swept = sweeps_ != before;
      if (needed() || (!swept && !fresh_.empty())) return true;
    }
    return false;
  }

  void release() {
    std::unique_lock lock{mutex_};
    left_over_.insert(left_over_.end(), fresh_.begin(), fresh_.end());
    fresh_.clear();
    const auto lists = std::exchange(left_over_, {});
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
  std::vector<PyObject*> fresh_;
  std::vector<PyObject*> sweeping_;   // Guarded by the GIL, which a sweep never drops.
  std::vector<PyObject*> left_over_;  // Swept, but not emptied.
  std::vector<std::function<bool()>> chores_;
  std::atomic<std::size_t> pending_{0};
  std::atomic<bool> has_fresh_{false};
  std::size_t sweeps_{};
  bool asleep_{};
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
  return sc::quick_owner(list_.inc_ref().ptr(),
                         [](void* list) noexcept { queue().add(static_cast<PyObject*>(list)); });
}

sc::owner owner_of(py::handle object) {
  bundle one;
  one.add(object);
  return one.to_owner();
}

void sweep_releases(harmless_test harmless) { queue().sweep(harmless); }

void add_chore(std::function<bool()> chore) { queue().add(std::move(chore)); }

bool on_release_thread() noexcept { return is_release_thread; }

std::size_t releases_pending() noexcept { return queue().pending(); }

void bind_release(py::module_& module) {
  module.def("run_releases", [] { queue().run(); });
  module.def("stop_releases", [] { queue().stop(); });
}

}  // namespace bindings
