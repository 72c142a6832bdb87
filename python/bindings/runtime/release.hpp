#pragma once

#include "runtime/python.hpp"

#include <functional>

// The core lets go of an owner on a thread that must never wait for the GIL. So Python objects
// travel in a bundle, and the owner's deleter only queues it for the release thread.
namespace bindings {

/// Python objects that are let go together. Copies share them. Use it with the GIL.
class bundle {
 public:
  void add(py::handle object);

  [[nodiscard]] std::size_t size() const noexcept {
    return list_ ? static_cast<std::size_t>(PyList_GET_SIZE(list_.ptr())) : 0;
  }

  /// Lets go of those at some positions, which the caller must hold too.
  void remove(std::size_t first, std::size_t last) const noexcept;

  /// Lets go now. Only for work that is known to be over.
  void clear() const noexcept;

  /// An owner that any thread may drop, which then clears the bundle. Make only one.
  [[nodiscard]] sc::owner to_owner() const;

 private:
  py::object list_;
};

/// A reference that any thread may drop, with or without the GIL.
class portable_reference {
 public:
  explicit portable_reference(py::handle object);

  /// Null after `clear`.
  [[nodiscard]] py::handle get() const noexcept;

  /// Lets go now, for all copies.
  void clear() const noexcept;

 private:
  sc::owner list_;
};

/// Does on this thread the queued releases that destroy nothing. In a busy loop that is all of
/// them, and the release thread then never has to take the GIL.
void sweep_releases();

/// Does all the queued releases on this thread, with their finalizers.
void release_now();

/// Runs `chore` on the release thread, with the GIL. The caller needs none.
void add_chore(std::function<void()> chore);

/// Bundles and chores that the release thread has yet to finish.
[[nodiscard]] std::size_t releases_pending() noexcept;

/// Not by `threading`, which some versions refuse once the main thread has ended.
void start_release_thread();

/// Waits up to a second for it to finish what it is doing. Whatever is left leaks.
void stop_release_thread();

}  // namespace bindings
