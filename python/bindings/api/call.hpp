#pragma once

#include "api/transfers.hpp"
#include "interop/operand.hpp"
#include "runtime/turns.hpp"

#include <memory_resource>

namespace bindings {

enum class use : std::uint8_t {
  read,
  write,
  watch,  ///< Read in place, and later: it cannot be converted or let go.
};

/// What a call waits for.
enum class follow : std::uint8_t {
  nothing,
  producers,  ///< Each operand's own stream.
};

/// What the core needs of a call.
struct call_terms {
  sc::stream_ref stream;
  const sc::owner& held;
  std::span<const sc::dependency> after;
  std::span<const sc::buffer_id> kept;
  bool wait_producer;

  [[nodiscard]] sc::copy_options for_copy(sc::read_mode read) const {
    return {read, held, after, wait_producer};
  }
  [[nodiscard]] sc::batch_options for_batch(sc::batch_options options) const {
    options.held = held;
    options.after = after;
    options.kept = kept;
    options.wait_producer = wait_producer;
    return options;
  }
};

/// One call from Python: its stream, what it holds and what it follows. Offer every operand, then
/// add them, then run. The operands must stay where they are until then.
class call {
 public:
  call(py::handle stream, follow ordering);
  ~call();
  call(const call&) = delete;
  call& operator=(const call&) = delete;

  /// For a call that cannot be captured: `None` never means a library's capturing stream.
  void stay_outside_captures() noexcept { may_join_capture_ = false; }

  /// If the caller named no stream, the first operand that has one decides.
  void offer(const operand& candidate);
  void offer(py::handle anything);
  void offer(const python_stream& candidate);

  void add(operand& used, use how);

  /// Waits for all that another stream has queued.
  void wait_for(sc::stream_ref other, std::optional<int> device);

  /// Makes the streams that it waited for wait in turn, once it has run.
  void lead_those_it_followed();

  /// Holds any object, with its buffer export or its storage.
  void keep(py::handle anything);

  [[nodiscard]] const python_stream& stream();

  [[nodiscard]] bool capturing();

  /// Runs `work(call_terms)` without the GIL.
  template <class Work>
  sc::transfer run(const Work& work) {
    owner_ = held_.to_owner();
    const call_terms terms{stream().handle, owner_, after_, kept_, ordering_ == follow::producers};
    turn mine;
    const sc::transfer result = without_gil([&] { return mine.take([&] { return work(terms); }); });
    record(result);
    return result;
  }

  /// The same, as a `Transfer`.
  template <class Work>
  py::object start(const Work& work) {
    return make_transfer(run(work), held_);
  }

  /// Wraps a buffer that `run` has filled.
  [[nodiscard]] py::object make_result(sc::buffer filled, array_type type);

  /// Runs `work(stream)` without the GIL, for a call that queues nothing.
  template <class Work>
  auto look(const Work& work) {
    return without_gil([&, handle = stream().handle] { return work(handle); });
  }

 private:
  struct added {
    const operand* what;
    std::size_t first_held;
    std::size_t last_held;
  };

  bool orders_producers();
  void record(const sc::transfer& result);

  std::optional<python_stream> stream_;
  bool may_join_capture_;
  library_id asked_already_{};
  follow ordering_;
  std::optional<bool> capturing_;
  bool captured_{};
  bundle held_;
  sc::owner owner_;
  std::vector<sc::dependency> after_;
  alignas(std::max_align_t) std::array<std::byte, 128> room_;  // A small call allocates no list.
  std::pmr::monotonic_buffer_resource lists_{room_.data(), room_.size()};
  std::pmr::vector<added> added_{&lists_};
  std::vector<sc::buffer_id> kept_;
  std::pmr::vector<device_array*> ours_{&lists_};
};

[[nodiscard]] sc::read_mode to_read_mode(py::handle read);

/// From a `wait_producer` argument.
[[nodiscard]] follow to_ordering(py::handle wait_producer);

}  // namespace bindings
