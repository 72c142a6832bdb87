
#include "api/batches.hpp"
#include "api/module.hpp"
#include "interop/makers.hpp"

// Copies into new device arrays that each have their own allocation, and may be another library's.
namespace bindings {
namespace {

/// The results of one call. Expect each source, then add each, then fill.
class new_arrays {
 public:
  new_arrays(python_call& current, maker_set& makers, int device)
      : current_{current}, makers_{makers}, device_{device} {
    if (!single_device()) {
      on_device_ = without_gil([&] { return std::make_unique<sc::use_device>(device); });
    }
  }

  /// If the caller named no stream, a result's library decides.
  void expect(py::handle kind) {
    const maker& its = makers_.of(kind, device_);
    if (!its.allocates() || std::ranges::find(libraries_, &its) != libraries_.end()) return;
    libraries_.push_back(&its);
    current_.offer(its.home());
  }

  /// Null keeps a position, by which the core's errors name the others.
  void add(const source_array* source) {
    maker* its = source != nullptr ? &makers_.of(source->kind, device_) : nullptr;
    if (its != nullptr) its->dtype_for(*source);
    entries_.push_back({source, its});
    srcs_.push_back(its != nullptr ? source->bytes(its->keeps_layout()) : sc::view{});
  }

  /// Null where `add` was given null.
  std::vector<py::object> fill(sc::read_mode read) {
    std::vector<py::object> results(entries_.size());
    std::vector<sc::view> dsts(entries_.size());
    allocate_theirs(results, dsts);
    std::vector<sc::buffer> ours(entries_.size());
    current_.run([&](core_arguments& terms) {
      for (std::size_t i = 0; i < entries_.size(); ++i) {
        if (entries_[i].source == nullptr || results[i]) continue;
        dsts[i] = ours[i] = sc::buffer{srcs_[i].nbytes(), terms.stream};
      }
      const source_array* only = entries_.size() == 1 ? entries_[0].source : nullptr;
      if (only != nullptr && only->name.index == operand_name::no_index) {
        return sc::copy(dsts[0], srcs_[0], terms.stream, terms.for_copy(read));
      }
      return sc::copy_batch(dsts, srcs_, terms.stream, terms.for_batch({.read = read}));
    });
    if (any_elsewhere_) current_.make_producers_wait();
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      const auto [source, its] = entries_[i];
      if (source == nullptr || results[i]) continue;
      results[i] = its->wrap(current_.make_result(std::move(ours[i]), source->type));
    }
    return results;
  }

 private:
  struct entry {
    const source_array* source;
    maker* its;
  };

  /// A library's new memory is free only in the order of its current stream.
  void wait_for_home(sc::stream_ref home) {
    if (home == current_.stream().handle) return;
    any_elsewhere_ = true;
    const bool home_captures = without_gil([&] { return sc::is_capturing(home); });
    if (home_captures && !current_.capturing()) {
      raise(PyExc_ValueError,
            "like takes memory from a library whose current stream is capturing, ",
            "but stream is not; pass that stream, or None");
    }
    if (!home_captures && current_.capturing()) without_gil([&] { sc::synchronize(home); });
    current_.wait_for(home, device_);
  }

  void allocate_theirs(std::vector<py::object>& results, std::vector<sc::view>& dsts) {
    if (libraries_.empty()) return;
    for (const maker* each : libraries_) wait_for_home(each->home().handle);
    // Otherwise the library's own stream order keeps a dropped result, and can reuse it at once.
    const bool holds = any_elsewhere_ || current_.capturing();
    const sc::relaxed_capture relaxed;
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      check_signals_at(i);
      const auto [source, its] = entries_[i];
      if (source == nullptr || !its->allocates()) continue;
      auto [made, data] = its->allocate(*source);
      if (holds) current_.keep(made);
      dsts[i] = {data, srcs_[i].nbytes()};
      results[i] = std::move(made);
    }
  }

  python_call& current_;
  maker_set& makers_;
  int device_;
  std::unique_ptr<sc::use_device> on_device_;
  std::vector<const maker*> libraries_;
  bool any_elsewhere_{};
  std::vector<entry> entries_;
  std::vector<sc::view> srcs_;
};

/// A named stream's, or else the source's, or else the current one.
int device_for(py::handle stream, std::optional<int> of_source) {
  if (single_device()) return 0;
  const sc::stream_ref handle = to_stream(stream).handle;
  if (handle.is_default() && of_source) return *of_source;
  return without_gil(
      [&] { return handle.is_default() ? sc::current_device() : sc::device_of(handle); });
}

/// With `passes`, an array that is on a GPU already is its own result.
py::list upload(std::span<operand> all, py::handle stream, py::handle read, py::handle like,
                bool passes) {
  const auto when = to_read_mode(read);
  maker_set makers{like, false};
  python_call current{stream, producers::waited_for};
  const auto stays = [&](const operand& each) {
    return passes && each.is_on_a_gpu() && makers.accepts(py::type::handle_of(each.object));
  };
  new_arrays made{current, makers,
                  device_for(stream, all.empty() || passes ? std::nullopt : all[0].device)};
  std::vector<std::optional<source_array>> sources(all.size());
  std::vector<bool> moves(all.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    moves[i] = !stays(all[i]);
    if (moves[i]) made.expect(py::type::handle_of(all[i].object));
  }
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (moves[i]) current.offer(all[i]);
  }
  for (std::size_t i = 0; i < all.size(); ++i) {
    check_signals_at(i);
    const bool unread = all[i].deferred();
    if (moves[i]) current.add(all[i], use::read);
    made.add(moves[i] && !(unread && stays(all[i])) ? &sources[i].emplace(all[i]) : nullptr);
  }
  const std::vector<py::object> filled = made.fill(when);
  py::list results{all.size()};
  for (std::size_t i = 0; i < all.size(); ++i) {
    results[i] = filled[i] ? py::handle{filled[i]} : all[i].object;
  }
  return results;
}

py::object upload_leaves(py::handle srcs, py::handle stream, py::handle read, py::handle like) {
  operand_list from{srcs, "srcs"};
  return upload(from.all, stream, read, like, true);
}

/// Arrays in one device allocation of ours, on their way to a consumer.
struct staged_batch {
  std::vector<source_array> arrays;
  std::vector<sc::buffer> parts;
  sc::transfer arrived;
  int device{};

  staged_batch() = default;
  staged_batch(staged_batch&&) noexcept = default;
  ~staged_batch() {
    for (sc::buffer& each : parts) drop(std::move(each));
  }
};

using staged_batch_type = native_type<staged_batch>;

py::object send(py::handle srcs, py::handle stream) {
  python_call current{stream, producers::waited_for};
  operand_list from{srcs, "srcs"};
  staged_batch sent;
  std::vector<sc::view> views;
  for (operand& each : from.all) {
    current.add(each, use::read);
    views.push_back(sent.arrays.emplace_back(each).bytes(true));
  }
  const auto was_read = [](const sc::view& each) {
    return each.nbytes() == 0 || (each.was_read != nullptr && *each.was_read);
  };
  auto made = current.upload(views);
  sent.parts = std::move(made.results);
  sent.arrived = std::move(made.done);
  sent.device = current.look(sc::device_of);
  const py::object reading =
      make_transfer(std::ranges::all_of(views, was_read) ? sc::transfer{} : sent.arrived, {});
  for (std::size_t i = 0; i < sent.parts.size(); ++i) {
    source_array& each = sent.arrays[i];
    sc::view moved = sent.parts[i];
    if (!each.dense_strides.empty()) {
      moved.run_bytes = each.memory.run_bytes;
      moved.dimensions = std::move(each.memory.dimensions);
    }
    each.memory = std::move(moved);
  }
  return py::make_tuple(staged_batch_type::make(std::move(sent)), reading);
}

py::object deliver(py::handle given, py::handle like, py::handle spare_stream) {
  const staged_batch& sent = staged_batch_type::self(given);
  maker_set makers{like, false};
  python_call current{{}, producers::waited_for};
  new_arrays made{current, makers, sent.device};
  for (const source_array& each : sent.arrays) made.expect(each.kind);
  current.offer(to_stream(spare_stream));
  // A graph cannot wait for an event from outside.
  if (current.capturing()) without_gil([&] { sent.arrived.wait(); });
  for (const source_array& each : sent.arrays) made.add(&each);
  py::list results;
  for (const py::object& each : made.fill(sc::read_mode::automatic)) results.append(each);
  return results;
}

}  // namespace

py::object to_device_like(py::handle src, py::handle stream, py::handle read, py::handle like) {
  operand from{src, {"src"}};
  return upload({&from, 1}, stream, read, like, false)[0];
}

py::object to_device_batch_like(py::handle srcs, py::handle stream, py::handle read,
                                py::handle like) {
  operand_list from{srcs, "srcs"};
  return upload(from.all, stream, read, like, false);
}

void bind_uploads(py::module_& module) {
  staged_batch_type::create(module, "streamcopy._core.StagedBatch",
                            "A batch that has been uploaded ahead.");
  define<upload_leaves>(module, "upload_leaves(srcs, stream, read, like)",
                        "`to_device_batch` that leaves arrays on a GPU as they are.");
  define<send>(module, "send(srcs, stream)",
               "Upload into a StagedBatch. The Transfer ends once the sources have been read.");
  define<deliver>(module, "deliver(staged_batch, like, spare_stream)",
                  "Copy a StagedBatch into separate arrays, on their library's current stream.");
}

}  // namespace bindings
