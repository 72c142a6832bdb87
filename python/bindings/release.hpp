#pragma once

#include "python.hpp"

#include <functional>

// The core lets go of an owner on a native thread, which must never wait for the GIL. So Python
// objects travel in a bundle, and the owner's deleter only queues it for a Python thread.
namespace bindings {

/// Python objects that are let go together. Copies share them. Use it with the GIL.
class bundle {
 public:
  void add(py::handle object);

  /// Lets go now. Only for work that is known to be over.
  void clear() const noexcept;

  [[nodiscard]] bool empty() const noexcept { return !list_ || PyList_GET_SIZE(list_.ptr()) == 0; }

  /// An owner that any thread may drop, which then clears the bundle. Make only one.
  [[nodiscard]] sc::owner to_owner() const;

 private:
  py::object list_;
};

[[nodiscard]] sc::owner owner_of(py::handle object);

/// Whether destroying an object runs no Python code, drops no GIL and calls no CUDA function.
using harmless_test = bool (*)(py::handle) noexcept;

/// Does on this thread the queued releases that destroy nothing, or only harmless objects. In a
/// busy loop that is all of them, and the release thread then never has to take the GIL.
void sweep_releases(harmless_test harmless);

/// Runs `chore` on the release thread, with the GIL, again and again until it returns true.
void add_chore(std::function<bool()> chore);

[[nodiscard]] bool on_release_thread() noexcept;

/// Bundles and chores that the release thread has yet to finish.
[[nodiscard]] std::size_t releases_pending() noexcept;

void bind_release(py::module_& module);

}  // namespace bindings
