#pragma once

#include "support/basics.hpp"
#include "support/waiting.hpp"

#include <cstddef>
#include <functional>
#include <memory>

namespace streamcopy::detail {

/// Runs `task(0)` to `task(count - 1)`, on the caller and on those workers that are awake.
/// Tasks may not throw. Destroying or replacing a group joins it.
class task_group {
 public:
  struct state;

  task_group() = default;
  task_group(std::size_t count, std::function<void(std::size_t)> task);
  task_group(task_group&&) noexcept = default;
  task_group& operator=(task_group&& other) noexcept;
  ~task_group() { join(); }

  /// Whether every task has been begun, and whether every one has ended.
  [[nodiscard]] bool handed_out() const noexcept;
  [[nodiscard]] bool finished() const noexcept;

  /// Runs one task, if any is left.
  bool help() noexcept;

  /// Helps with the tasks that are left, and waits for the rest.
  void join() noexcept;

 private:
  std::shared_ptr<state> state_;
};

/// Wakes as many workers as a call repays. They sleep again when no call is left.
class helpers : immovable {
 public:
  explicit helpers(std::size_t call_bytes);
  ~helpers();

  /// Again, for a call that may have waited since.
  void rouse();

 private:
  std::size_t count_{};
  clock::time_point roused_{};
  bool could_use_some_;
};

/// How large a task should be when `nbytes` are shared out. All of it, if it is small.
[[nodiscard]] std::size_t task_bytes(std::size_t nbytes);

void start_workers();
[[nodiscard]] std::size_t workers_started() noexcept;

}  // namespace streamcopy::detail
