#include "api/batches.hpp"
#include "api/module.hpp"
#include "interop/makers.hpp"

#include <numeric>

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
    sources_.push_back(source);
    made_by_.push_back(its);
    srcs_.push_back(its != nullptr ? source->bytes(its->keeps_layout()) : sc::view{});
  }

  /// Tied sources are then read once. Their results are one array if `kept`, and else copies.
  void read_ties_once(bool kept) {
    ties_ = find_ties(sources_);
    std::erase_if(ties_, [&](tie each) {
      return !made_by_[each.first]->same_library(*made_by_[each.later]);
    });
    keeps_ties_ = kept;
    if (!kept) return;
    for (const tie each : ties_) made_by_[each.later] = nullptr;
  }

  /// Leaves it to the caller to make the libraries' streams wait for `done`. The call holds the
  /// arrays that they allocate only through `list`, which the caller may empty after that.
  void leave_unordered(py::handle list) {
    unordered_ = share(list);
    current_.hold(list);
  }

  sc::transfer done;

  /// Null where `add` was given null.
  std::vector<py::object> fill(sc::read_mode read) {
    std::vector<py::object> results(sources_.size());
    std::vector<sc::view> dsts(sources_.size());
    allocate_theirs(results, dsts);
    std::vector<sc::buffer> ours(sources_.size());
    const auto is_ours = [&](std::size_t i) { return made_by_[i] != nullptr && !results[i]; };
    done = current_.run([&](core_arguments& terms) {
      for (std::size_t i = 0; i < sources_.size(); ++i) {
        if (is_ours(i)) dsts[i] = ours[i] = sc::buffer{srcs_[i].nbytes(), terms.stream};
      }
      return copy_into(dsts, terms, read);
    });
    if (any_elsewhere_ && !unordered_) current_.make_producers_wait();
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      if (!is_ours(i)) continue;
      results[i] = made_by_[i]->wrap(current_.make_result(std::move(ours[i]), sources_[i]->type));
    }
    for (const auto [first, later] : ties_) {
      if (keeps_ties_) results[later] = results[first];
    }
    return results;
  }

 private:
  sc::transfer copy_into(std::span<sc::view> dsts, core_arguments& terms, sc::read_mode read) {
    const source_array* only = sources_.size() == 1 ? sources_[0] : nullptr;
    if (only != nullptr && only->name.index == operand_name::no_index) {
      return sc::copy(dsts[0], srcs_[0], terms.stream, terms.for_copy(read));
    }
    view_pairs on_device;
    for (const auto [first, later] : ties_) {
      srcs_[later] = {};
      if (keeps_ties_) continue;
      on_device.dsts.push_back(std::exchange(dsts[later], {}));
      on_device.srcs.push_back(dsts[first]);
    }
    const sc::owner held = terms.held;
    auto crossed = sc::copy_batch(dsts, srcs_, terms.stream, terms.for_batch({.read = read}));
    for (const auto [first, later] : ties_) {
      const bool* was_read = sources_[first]->memory.was_read;
      if (bool* too = sources_[later]->memory.was_read) *too = was_read != nullptr && *was_read;
    }
    if (on_device.dsts.empty()) return crossed;
    return sc::copy_batch(on_device.dsts, on_device.srcs, terms.stream, {.held = held});
  }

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
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      check_signals_at(i);
      if (made_by_[i] == nullptr || !made_by_[i]->allocates()) continue;
      auto [made, data] = made_by_[i]->allocate(*sources_[i]);
      if (unordered_) {
        py::list{unordered_}.append(made);
      } else if (holds) {
        current_.keep(made);
      }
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
  py::object unordered_;
  std::vector<const source_array*> sources_;
  std::vector<maker*> made_by_;  // Null for a source that gets no array of its own.
  std::vector<sc::view> srcs_;
  std::vector<tie> ties_;
  bool keeps_ties_{};
};

/// A named stream's, or else the source's, or else the current one.
int device_for(py::handle stream, std::optional<int> of_source) {
  if (single_device()) return 0;
  const sc::stream_ref handle = to_stream(stream).handle;
  if (handle.is_default() && of_source) return *of_source;
  return without_gil(
      [&] { return handle.is_default() ? sc::current_device() : sc::device_of(handle); });
}

/// In a tree, an array that is on a GPU already is its own result, unless `device` is another.
struct tree_rules {
  std::optional<int> device;
  bool keep_ties{};
  py::handle
      unordered;  ///< If given, as for `leave_unordered`. The Transfer is then the last result.
};

int device_for_tree(py::handle stream, std::optional<int> named) {
  if (!named) return device_for(stream, {});
  without_gil([&] { const sc::use_device exists{*named}; });
  if (const int found = device_for(stream, named); found != *named) {
    raise(PyExc_ValueError, "device is ", *named, " but stream is on device ", found,
          "; pass one of them");
  }
  return *named;
}

py::list upload(std::span<operand> all, py::handle stream, py::handle read, py::handle like,
                std::optional<tree_rules> tree = {}) {
  const auto when = to_read_mode(read);
  maker_set makers{like, false};
  python_call current{stream, producers::waited_for};
  const int device = tree ? device_for_tree(stream, tree->device)
                          : device_for(stream, all.empty() ? std::nullopt : all[0].device);
  const bool device_named = tree && tree->device;
  const auto stays = [&](const operand& each) {
    return tree && each.is_on_a_gpu() && makers.accepts(py::type::handle_of(each.object)) &&
           (!device_named || each.device.value_or(device) == device);
  };
  new_arrays made{current, makers, device};
  std::vector<std::optional<source_array>> sources(all.size());
  std::vector<bool> moves(all.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    moves[i] = !stays(all[i]);
    if (moves[i]) made.expect(py::type::handle_of(all[i].object));
  }
  if (device_named) current.offer(python_stream::bare(0));  // A source's may be on another.
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (moves[i]) current.offer(all[i]);
  }
  for (std::size_t i = 0; i < all.size(); ++i) {
    check_signals_at(i);
    const bool unread = all[i].deferred();
    if (moves[i]) current.add(all[i], use::read);
    made.add(moves[i] && !(unread && stays(all[i])) ? &sources[i].emplace(all[i]) : nullptr);
  }
  if (tree) made.read_ties_once(tree->keep_ties);
  const bool unordered = tree && tree->unordered;
  if (unordered) {
    made.leave_unordered(tree->unordered);
    // They may be writing a pinned source.
    for (const python_stream& each : current_streams(device)) current.wait_for(each.handle, device);
  }
  const std::vector<py::object> filled = made.fill(when);
  py::list results{all.size()};
  for (std::size_t i = 0; i < all.size(); ++i) {
    results[i] = filled[i] ? py::handle{filled[i]} : all[i].object;
  }
  if (unordered) results.append(current.to_python(made.done));
  return results;
}

py::object upload_leaves(py::handle srcs, py::handle stream, py::handle read, py::handle like,
                         py::handle device, py::handle keep_ties) {
  const tree_rules rules{to_device_number(device), to_bool(keep_ties, {"keep_ties"})};
  operand_list from{srcs, "srcs"};
  return upload(from.all, stream, read, like, rules);
}

py::object start_upload(py::handle srcs, py::handle stream, py::handle like, py::handle device,
                        py::handle allocated) {
  operand_list from{srcs, "srcs"};
  return upload(from.all, stream, {}, like, tree_rules{to_device_number(device), false, allocated});
}

py::object device_of_tree(py::handle stream, py::handle device) {
  return py::int_{device_for_tree(stream, to_device_number(device))};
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

py::object send(py::handle srcs, py::handle stream, py::handle producers_wait) {
  python_call current{stream, producers::waited_for};
  operand_list from{srcs, "srcs"};
  staged_batch sent;
  sent.arrays.reserve(from.all.size());
  std::vector<const source_array*> sources;
  std::vector<sc::view> views;
  for (operand& each : from.all) {
    current.add(each, use::read);
    views.push_back(sources.emplace_back(&sent.arrays.emplace_back(each))->bytes(true));
  }
  std::vector<std::size_t> part_of(views.size());
  std::iota(part_of.begin(), part_of.end(), 0);
  for (const auto [first, later] : find_ties(sources)) {
    views[later] = {};
    part_of[later] = first;
  }
  auto made = current.upload(views);
  sent.parts = std::move(made.results);
  sent.arrived = std::move(made.done);
  sent.device = current.look(sc::device_of);
  const bool ordered = to_bool(producers_wait, {"producers_wait"});
  if (ordered) current.make_producers_wait();
  const auto may_be_reused = [&](std::size_t i) {
    return views[i].nbytes() == 0 || from.all[i].was_read || (ordered && from.all[i].producer);
  };
  const py::object reading = make_transfer(
      std::ranges::all_of(part_of, may_be_reused) ? sc::transfer{} : sent.arrived, {});
  for (std::size_t i = 0; i < sent.parts.size(); ++i) {
    source_array& each = sent.arrays[i];
    sc::view moved = sent.parts[part_of[i]];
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
  return upload({&from, 1}, stream, read, like)[0];
}

py::object to_device_batch_like(py::handle srcs, py::handle stream, py::handle read,
                                py::handle like) {
  operand_list from{srcs, "srcs"};
  return upload(from.all, stream, read, like);
}

void bind_uploads(py::module_& module) {
  staged_batch_type::create(module, "streamcopy._core.StagedBatch",
                            "A batch that has been uploaded ahead.");
  define<upload_leaves>(module, "upload_leaves(srcs, stream, read, like, device, keep_ties)",
                        "`to_device_batch` that leaves arrays on a GPU as they are.");
  define<start_upload>(module, "start_upload(srcs, stream, like, device, allocated)",
                       "`upload_leaves` that no other stream waits for. Its Transfer comes last.");
  define<device_of_tree>(module, "device_of_tree(stream, device)",
                         "Where `upload_leaves` uploads.");
  define<send>(module, "send(srcs, stream, producers_wait)",
               "Upload into a StagedBatch. The sources may be reused once the Transfer has ended.");
  define<deliver>(module, "deliver(staged_batch, like, spare_stream)",
                  "Copy a StagedBatch into separate arrays, on their library's current stream.");
}

}  // namespace bindings
