#pragma once

#include "device_array.hpp"
#include "operand.hpp"
#include "transfers.hpp"

namespace bindings {

enum class use : std::uint8_t {
  read,
  write,
  watch,  ///< A use that later calls need not follow.
};

/// One call from Python: its stream, what it holds and what it follows. Offer every operand, then
/// add them, then run.
class call {
 public:
  call(py::handle stream, follow ordering);
  ~call();
  call(const call&) = delete;
  call& operator=(const call&) = delete;

  /// If the caller named no stream, the first operand that has one decides.
  void offer(const operand& candidate);
  void offer(py::handle anything);

  void add(operand& used, use how);

  /// Holds any object, with its buffer export if it has one.
  void keep(py::handle anything);

  /// Holds and follows new memory that the call fills.
  void add_result(py::handle result, const device_memory& memory);

  [[nodiscard]] const python_stream& stream();

  /// Runs `work(stream, owner, dependencies)` without the GIL.
  template <class Work>
  sc::transfer run(const Work& work) {
    const sc::stream_ref handle = stream().handle;
    owner_ = held_.to_owner();
    const sc::transfer result = without_gil([&] { return work(handle, owner_, after_.all()); });
    record(result);
    return result;
  }

  /// The same, as a `Transfer`.
  template <class Work>
  py::object start(const Work& work) {
    return make_transfer(run(work), held_);
  }

 private:
  bool orders_producers();
  void record(const sc::transfer& result);

  std::optional<python_stream> stream_;
  follow ordering_;
  std::optional<bool> capturing_;
  bundle held_;
  sc::owner owner_;
  bool has_exports_{};
  dependencies after_;
  std::vector<std::pair<device_array*, bool>> used_;
};

[[nodiscard]] sc::read_mode to_read_mode(py::handle read);

}  // namespace bindings
