#include "runtime/release.hpp"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

namespace bindings {
namespace {

/// One at a time. If a finalizer blocks, another thread can then still let go of the rest.
void clear_list(PyObject* list) {
  while (PyList_GET_SIZE(list) > 0) {
    PyObject* item = PyList_GET_ITEM(list, PyList_GET_SIZE(list) - 1);
    Py_SET_SIZE(list, PyList_GET_SIZE(list) - 1);
    or_park([item] {
      Py_DECREF(item);
      return true;
    });
  }
}

/// Drops items from the end for as long as that destroys none. Returns whether the list is empty.
bool drop_shared_items(PyObject* list) noexcept {
  for (Py_ssize_t size = PyList_GET_SIZE(list); size > 0; --size) {
    PyObject* item = PyList_GET_ITEM(list, size - 1);
    if (Py_REFCNT(item) == 1) return false;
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

  void add(std::function<void()> chore) {
    post([&] { chores_.push_back(std::move(chore)); });
  }

  void stop() {
    std::unique_lock lock{mutex_};
    stopped_ = true;
    asleep_ = false;
    woken_.notify_all();
    woken_.wait_for(lock, std::chrono::seconds{1}, [&] { return ended_; });
  }

  [[nodiscard]] std::size_t pending() const noexcept { return pending_; }

  void sweep() {
    if (!has_fresh_.load(std::memory_order_relaxed)) return;
    {
      const std::scoped_lock lock{mutex_};
      has_fresh_.store(false, std::memory_order_relaxed);
      sweeping_.swap(fresh_);
      ++sweeps_;
    }
    pending_ -= std::erase_if(sweeping_, [&](PyObject* list) {
      const bool emptied = drop_shared_items(list);
      if (emptied) Py_DECREF(list);
      return emptied;
    });
    if (sweeping_.empty()) return;
    const std::scoped_lock lock{mutex_};
    left_over_.insert(left_over_.end(), sweeping_.begin(), sweeping_.end());
    sweeping_.clear();
    wake();
  }

  void release_lists() {
    std::unique_lock lock{mutex_};
    left_over_.insert(left_over_.end(), fresh_.begin(), fresh_.end());
    fresh_.clear();
    const auto lists = std::exchange(left_over_, {});
    lock.unlock();
    for (PyObject* list : lists) {
      clear_list(list);
      Py_DECREF(list);
    }
    pending_ -= lists.size();
  }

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

  void note_end() {
    const std::scoped_lock lock{mutex_};
    ended_ = true;
    woken_.notify_all();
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
    release_lists();
    std::unique_lock lock{mutex_};
    auto chores = std::exchange(chores_, {});
    lock.unlock();
    for (auto& chore : chores) {
      chore();
      chore = nullptr;
    }
    pending_ -= chores.size();
  }

  std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<PyObject*> fresh_;
  std::vector<PyObject*> sweeping_;   // Guarded by the GIL, which a sweep never drops.
  std::vector<PyObject*> left_over_;  // Swept, but not emptied.
  std::vector<std::function<void()>> chores_;
  std::atomic<std::size_t> pending_{0};
  std::atomic<bool> has_fresh_{false};
  std::size_t sweeps_{};
  bool asleep_{};
  bool stopped_{};
  bool ended_{};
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

void bundle::remove(std::size_t first, std::size_t last) const noexcept {
  for (std::size_t i = first; i < std::min(last, size()); ++i) {
    PyList_SetItem(list_.ptr(), static_cast<Py_ssize_t>(i), Py_NewRef(Py_None));
  }
}

void bundle::clear() const noexcept {
  if (size() == 0) return;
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

portable_reference::portable_reference(py::handle object) {
  bundle one;
  one.add(object);
  list_ = one.to_owner();
}

py::handle portable_reference::get() const noexcept {
  auto* list = static_cast<PyObject*>(const_cast<void*>(list_.get()));
  return PyList_GET_SIZE(list) > 0 ? PyList_GET_ITEM(list, 0) : nullptr;
}

void portable_reference::clear() const noexcept {
  clear_list(static_cast<PyObject*>(const_cast<void*>(list_.get())));
}

void sweep_releases() { queue().sweep(); }

void release_now() {
  const sc::relaxed_capture relaxed;
  queue().release_lists();
}

void add_chore(std::function<void()> chore) { queue().add(std::move(chore)); }

std::size_t releases_pending() noexcept { return queue().pending(); }

void start_release_thread() {
  std::promise<void> known_to_python;
  const std::future<void> started = known_to_python.get_future();
  std::thread{[known = std::move(known_to_python)]() mutable {
    sc::declare_background_thread();
    {
      const gil_acquire held;
      try {
        invoke(imported("threading", "current_thread")).attr("name") = "streamcopy-release";
      } catch (const python_error&) {
        PyErr_WriteUnraisable(nullptr);
      }
      known.set_value();
      queue().run();
    }
    queue().note_end();
  }}.detach();
  without_gil([&] { started.wait(); });  // It could not join an interpreter that has begun to exit.
}

void stop_release_thread() {
  if (!sc::forked_after_use()) without_gil([] { queue().stop(); });
}

}  // namespace bindings
