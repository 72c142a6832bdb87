#pragma once

#include "interop/operand.hpp"

namespace bindings {

enum class use : std::uint8_t {
  read,
  write,
  watch,  ///< Read in place, and later: it cannot be converted or let go.
};

/// Whether a call waits for each operand's own stream.
enum class producers : std::uint8_t { ignored, waited_for };

/// A `Transfer`. Once it has reported completion, `held` has been let go.
[[nodiscard]] py::object make_transfer(sc::transfer work, held_objects held);

/// Gives a `Transfer` its `missing` and `unexpected`.
[[nodiscard]] py::object with_skipped_paths(py::object transfer, py::handle paths);

/// What the core needs of a call. The options take `held`.
struct core_arguments {
  sc::stream_ref stream;
  sc::owner held;
  std::span<const sc::dependency> after;
  std::span<const sc::buffer_id> kept;
  bool wait_producer;

  [[nodiscard]] sc::copy_options for_copy(sc::read_mode read) {
    return {read, std::move(held), after, wait_producer};
  }
  [[nodiscard]] sc::batch_options for_batch(sc::batch_options options) {
    options.held = std::move(held);
    options.after = after;
    options.kept = kept;
    options.wait_producer = wait_producer;
    return options;
  }
};

/// One call from Python: its stream, what it holds and what it waits for. Offer every operand, then
/// add them, then run. The operands must stay where they are until then.
class python_call : immovable {
 public:
  python_call(py::handle stream, producers ordering);
  ~python_call();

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
  void make_producers_wait();

  /// PyTorch's allocator is told of a stream other than a tensor's own, in case `resize_` frees the
  /// memory early. That is needless if the tensor's own stream is about to wait, or it is ours.
  void leave_allocator_untold() noexcept { tells_allocator_ = false; }

  /// Holds any object, with its buffer export or its storage.
  void keep(py::handle anything);

  /// For a tensor whose own stream is not the call's.
  void tell_allocator_of(py::handle tensor, py::handle storage);

  /// The allocator records an event on the stream much later, so that must be known to last. If the
  /// call's is not, this is one of ours, which `run` makes wait for the call.
  [[nodiscard]] const python_stream& stream_for_allocator();

  /// `run` does it for the tensors that are left.
  void tell_allocator() { finish_telling_allocator(start_telling_allocator()); }

  /// Holds just the object.
  void hold(py::handle object) { held_.add(object); }

  [[nodiscard]] const python_stream& stream();

  [[nodiscard]] bool capturing();

  /// Runs `work(core_arguments&)` without the GIL.
  template <class Work>
  sc::transfer run(const Work& work) {
    const sc::stream_ref on = stream().handle;
    const py::object telling = tensors_elsewhere_ ? start_telling_allocator() : py::object{};
    has_run_ = true;
    core_arguments terms{on, held_.to_owner(on.get()), after_, kept_,
                         ordering_ == producers::waited_for};
    sc::transfer result = without_gil([&] {
      sc::transfer queued = work(terms);
      if (stand_in_) queued.block(stand_in_->handle);
      return queued;
    });
    record(result);
    finish_telling_allocator(telling);  // It takes a microsecond a tensor, which the copy hides.
    return result;
  }

  /// The same, as a `Transfer`.
  template <class Work>
  py::object start(const Work& work) {
    return to_python(run(work));
  }
  [[nodiscard]] py::object to_python(sc::transfer done) const {
    return make_transfer(std::move(done), held_);
  }

  /// Runs `to_device_batch`.
  sc::batch_upload upload(std::span<const sc::view> srcs, sc::read_mode read = {},
                          const sc::allocation_options& memory = {}) {
    sc::batch_upload made;
    run([&](core_arguments& terms) {
      made = sc::to_device_batch(srcs, terms.stream, {terms.for_copy(read), memory});
      return made.done;
    });
    return made;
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
  [[nodiscard]] py::object start_telling_allocator();
  static void finish_telling_allocator(py::handle started);
  void record(const sc::transfer& result);

  std::optional<python_stream> stream_;
  std::optional<python_stream> stand_in_;
  bool may_join_capture_;
  library_id asked_already_{};
  producers ordering_;
  std::optional<bool> capturing_;
  bool captured_{};
  bool has_run_{};
  bool tells_allocator_{true};
  py::object tensors_elsewhere_;  // This and the next are lists, or null.
  py::object their_storages_;
  held_objects held_;
  inline_vector<sc::dependency, 2> after_;
  inline_vector<added, 2> added_;
  std::vector<sc::buffer_id> kept_;
  inline_vector<device_array*, 2> ours_;
};

[[nodiscard]] sc::read_mode to_read_mode(py::handle read);

/// From a `wait_producer` argument.
[[nodiscard]] producers to_ordering(py::handle wait_producer);

[[nodiscard]] py::object make_plan(const sc::explanation& summary);
[[nodiscard]] py::object make_plan(const sc::add_plan& chosen);

}  // namespace bindings
