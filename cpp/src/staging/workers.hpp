#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace streamcopy::detail {

/// Runs `task(0)` to `task(count - 1)` on the staging workers while the caller does something else.
/// Tasks may not throw. Destroying or replacing a group joins it.
class task_group {
 public:
  struct state;

  task_group() = default;
  task_group(std::size_t count, std::function<void(std::size_t)> task);
  task_group(task_group&&) noexcept = default;
  task_group& operator=(task_group&& other) noexcept;
  ~task_group() { join(); }

  /// Helps with the tasks that are left, and waits for the rest.
  void join() noexcept;

 private:
  std::shared_ptr<state> state_;
};

/// How large a task should be when `nbytes` are shared out. All of it, if it is small.
[[nodiscard]] std::size_t task_bytes(std::size_t nbytes);

void start_workers();
[[nodiscard]] std::size_t workers_started() noexcept;

}  // namespace streamcopy::detail
