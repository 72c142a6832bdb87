#pragma once

#include "runtime/python.hpp"

#include <streamcopy/detail/inline_vector.hpp>

// The core lets go of an owner on a thread that must never wait for the GIL. So that only puts the
// owner's Python objects in one queue, and a thread that has the GIL lets them go from there.
namespace bindings {

using sc::detail::inline_vector;

/// Python objects that are let go together. Copies share them, and are empty afterwards. Use it
/// with the GIL.
class held_objects {
 public:
  struct entry;

  void add(py::handle object);
  [[nodiscard]] std::size_t size() const noexcept;

  /// Null once it is empty.
  [[nodiscard]] py::handle first() const noexcept;

  /// Lets go of those at some positions, which the caller must hold too.
  void remove(std::size_t first, std::size_t last) const noexcept;

  /// An owner that any thread may drop, which queues the objects. Once any have been added, make
  /// exactly one. `stream` is the one whose work needs them.
  [[nodiscard]] sc::owner to_owner(sc::stream_handle stream = nullptr) const noexcept;

  /// Whether that owner has been dropped.
  [[nodiscard]] bool queued() const noexcept;

  /// Lets go now. Only for work that is known to be over.
  void let_go() const noexcept;

 private:
  friend class release_queue;

  [[nodiscard]] entry* find() const noexcept;

  entry* entry_{};
  std::uint64_t serial_{};  // Entries are reused.
};

/// A reference that any thread may drop, with or without the GIL.
class portable_reference {
 public:
  explicit portable_reference(py::handle object) {
    held_.add(object);
    owner_ = held_.to_owner();
  }

  /// Null after `clear`.
  [[nodiscard]] py::handle get() const noexcept { return held_.first(); }

  /// Lets go now, for all copies.
  void clear() const noexcept { held_.let_go(); }

 private:
  held_objects held_;
  sc::owner owner_;
};

/// Lets go of the queued objects that others hold too. In a loop of calls that is all of them, and
/// the release thread then never has to take the GIL.
void let_go_of_shared_objects() noexcept;

/// Lets go of what is queued, with its finalizers: all of it, or that of one stream's work.
void let_go_of_queued_objects(sc::stream_handle stream = nullptr);

/// The entries that have yet to be let go.
[[nodiscard]] std::size_t releases_pending() noexcept;

/// Dropping a buffer, or a loan of one, records events on its consumers' streams. Any thread may
/// call these, with or without the GIL. Events that have to be put off are recorded at the right
/// thread's next call, or by the main thread as soon as it runs Python code.
void drop(sc::buffer unused) noexcept;
void drop(sc::owner loan) noexcept;

/// Records the events that were left to this thread.
void settle_dropped_buffers();

/// Not by `threading`, which some versions refuse once the main thread has ended.
void start_release_thread();

/// Waits up to a second for it to finish what it is doing. Whatever is left leaks.
void stop_release_thread();

}  // namespace bindings
