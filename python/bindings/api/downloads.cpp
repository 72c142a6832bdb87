#include "api/leaves.hpp"
#include "api/module.hpp"
#include "interop/pinned_arrays.hpp"

// Copies into new host arrays.
namespace bindings {
namespace {

constexpr const char* download_waits = "the result of to_host_async waits for the stream";

/// Fills the new pageable memory of `allocate(source)`, which gives an object and its address.
template <class Allocate>
py::object download(py::handle src, py::handle stream, bool keeps_layout, Allocate allocate) {
  python_call current{stream, producers::waited_for};
  current.stay_outside_captures();
  operand from{src, {"src"}};
  current.offer(from);
  current.add(from, use::read);
  refuse_capture(current, from.device, "to_host waits for the stream");
  current.leave_allocator_untold();  // It is complete on return.
  const source_array source{from};
  const sc::view bytes = source.bytes(keeps_layout);
  const std::pair<py::object, void*> result = allocate(source);
  current.keep(result.first);
  const auto done = current.run([&](core_arguments& terms) {
    return sc::copy({result.second, bytes.nbytes()}, bytes, terms.stream,
                    terms.for_copy(sc::read_mode::automatic));
  });
  if (!done.immediate()) without_gil([&] { done.wait(); });
  return result.first;
}

/// New bytes, as the source's copy.
py::array shaped(py::array bytes, const source_array& source, bool keeps_layout) {
  return {source.type.dtype, source.type.shape, keeps_layout ? source.dense_strides : extents{},
          bytes.mutable_data(), bytes};
}

array_type bytes_of(const source_array& source) {
  return {{static_cast<std::int64_t>(source.type.nbytes())}, byte_dtype()};
}

py::object to_host(py::handle src, py::handle stream, py::handle like) {
  maker its;
  if (!omitted(like)) its = maker_set{like, true}.of(py::type::handle_of(src));
  return its.wrap(download(src, stream, its.keeps_layout(), [&](const source_array& source) {
    its.dtype_for(source);
    py::array made = its.keeps_layout() ? shaped(new_host_array(bytes_of(source)), source, true)
                                        : new_host_array(source.type);
    return std::pair{made, made.mutable_data()};
  }));
}

py::object to_bytes(py::handle src, py::handle stream) {
  return download(src, stream, false, [](const source_array& source) {
    const auto nbytes = static_cast<Py_ssize_t>(source.type.nbytes());
    auto made = checked(PyBytes_FromStringAndSize(nullptr, nbytes));
    return std::pair{made, PyBytes_AS_STRING(made.ptr())};
  });
}

/// Pinning takes longer than the copy, and a copy on the device far less than either. It must
/// leave most of the free memory to the program.
bool fits_a_snapshot(python_call& current, std::span<const operand> all, std::size_t least_bytes,
                     std::size_t nbytes) {
  return nbytes >= least_bytes && current.look([&](sc::stream_ref on) {
    const int device = sc::device_of(on);
    const auto here = [&](const operand& each) { return each.device.value_or(device) == device; };
    return std::ranges::all_of(all, here) &&
           nbytes <= sc::detail::describe_device(device).free_bytes / 4;
  });
}

/// The results of `to_host_async`, and the copies that fill them.
///
/// A result is always pageable and private: a forked child shares pinned memory with its parent,
/// and would see the next download's bytes in it.
class new_host_arrays {
 public:
  new_host_arrays(python_call& current, py::handle srcs, py::handle like, bool keep_ties)
      : current_{current}, makers_{like, true}, from_{srcs, "srcs"} {
    from_.offer_to(current);
    from_.add_to(current, use::read, &makers_);
    for (std::size_t i = 0; const source_array& each : from_.arrays) {
      maker& its = makers_.of(each.kind);
      its.dtype_for(each);
      const bool crosses = from_.read.all[i].is_on_a_gpu() && !from_.is_repeat(i);
      views_.push_back(crosses ? each.bytes(its.keeps_layout()) : sc::view{});
      ++i;
    }
    for (std::size_t i = 0; i < from_.size(); ++i) make_result(i, keep_ties);
  }

  /// Queues the copies that read the sources on a GPU.
  py::object start(std::size_t least_snapshot_bytes) {
    std::size_t nbytes = 0;
    for (const sc::view& each : views_) nbytes += each.nbytes();
    const auto on_device = follow_sources(current_, from_, download_waits);
    if (nbytes == 0) return make_transfer({}, {});
    const bool fits = fits_a_snapshot(current_, from_.read.all, least_snapshot_bytes, nbytes);
    sc::transfer done = fits ? take_snapshot() : copy_to_pinned();
    current_.make_producers_wait();
    return current_.to_python(std::move(done));
  }

  py::list results;   ///< For each source, a NumPy array and its wrapper. Kept ties share both.
  py::list arrivals;  ///< Pairs of a result's bytes and those that `start` fills.
  py::list repeats;   ///< Pairs of tied results' bytes, to be copied after those.

 private:
  void make_result(std::size_t i, bool keep_ties) {
    const source_array& source = from_.arrays[i];
    operand& read = from_.read.all[i];
    const std::size_t first = from_.firsts[i];
    const bool on_host = views_[first].nbytes() == 0;
    read.was_read = on_host;
    if (first != i && keep_ties) {
      targets_.push_back(targets_[first]);
      results.append(results[first]);
      return;
    }
    const maker& its = makers_.of(source.kind);
    const py::array& bytes = targets_.emplace_back(new_host_array(bytes_of(source)));
    const py::array result = shaped(bytes, source, its.keeps_layout());
    results.append(py::make_tuple(result, its.wrapper() ? its.wrapper() : py::handle{Py_None}));
    if (first != i && !on_host) repeats.append(py::make_tuple(bytes, targets_[first]));
    if (!on_host || result.size() == 0) return;
    const py::array values{source.type.dtype, source.type.shape, read.strides, read.data,
                           py::none{}};
    invoke(imported("numpy", "copyto"), result, values);  // The host may change it next.
  }

  sc::transfer take_snapshot() {
    auto [copies, done] = current_.upload(views_);
    for (std::size_t i = 0; i < copies.size(); ++i) {
      if (copies[i].size() == 0) continue;
      const auto copy = current_.make_result(std::move(copies[i]), bytes_of(from_.arrays[i]));
      arrivals.append(py::make_tuple(targets_[i], copy));
    }
    return done;
  }

  sc::transfer copy_to_pinned() {
    std::vector<sc::destination> dsts(views_.size());
    for (std::size_t i = 0; i < views_.size(); ++i) {
      if (views_[i].nbytes() == 0) continue;
      py::array pinned = new_pinned_array(bytes_of(from_.arrays[i]));
      current_.keep(pinned);
      dsts[i] = {pinned.mutable_data(), views_[i].nbytes()};
      arrivals.append(py::make_tuple(targets_[i], pinned));
    }
    return current_.run([&](core_arguments& terms) {
      return sc::copy_batch(dsts, views_, terms.stream, terms.for_batch({}));
    });
  }

  python_call& current_;
  maker_set makers_;
  leaves from_;
  std::vector<sc::view> views_;  // Empty for a source on the host, and for a tied one.
  std::vector<py::array> targets_;
};

py::object start_download(py::handle srcs, py::handle stream, py::handle like, py::handle keep_ties,
                          py::handle least_snapshot_bytes) {
  python_call current{stream, producers::waited_for};
  new_host_arrays made{current, srcs, like, to_bool(keep_ties, {"keep_ties"})};
  const auto taken = made.start(to_unsigned(least_snapshot_bytes, {"least_snapshot_bytes"}));
  return py::make_tuple(made.results, taken, made.arrivals, made.repeats);
}

py::object download_leaves(py::handle pairs, py::handle stream) {
  python_call current{stream, producers::waited_for};
  const leaf_pairs paired{current, share(pairs), casting::not_offered, use::read};
  for (const operand& each : paired.dsts.read.all) {
    if (each.is_on_a_gpu()) raise(PyExc_ValueError, each.name, " is on a GPU; use copy_tree");
  }
  const auto on_device = follow_sources(current, paired.srcs, download_waits);
  // Host arrays are read now. A device array is read in stream order, even in pinned memory.
  const view_pairs& all = paired.views;
  view_pairs now = all;
  view_pairs later = all;
  for (std::size_t i = 0; i < all.srcs.size(); ++i) {
    view_pairs& without = all.srcs[i].on_device || all.srcs[i].allocated_on ? now : later;
    without.dsts[i] = without.srcs[i] = {};
  }
  auto done = current.start([&](core_arguments& terms) {
    sc::batch_options options = terms.for_batch({});
    if (std::ranges::any_of(now.srcs, [](const sc::view& each) { return each.nbytes() > 0; })) {
      static_cast<void>(sc::explain_batch(all.dsts, all.srcs, terms.stream));  // For its checks.
      options.read = sc::read_mode::now;
      sc::copy_batch(now.dsts, now.srcs, terms.stream, options);
      options.read = sc::read_mode::automatic;
    }
    return sc::copy_batch(later.dsts, later.srcs, terms.stream, std::move(options));
  });
  current.make_producers_wait();
  return done;
}

}  // namespace

void bind_downloads(py::module_& module) {
  define<to_host>(module, "to_host(src, stream=None, *, like=None)",
                  "Copy into a new NumPy array, or one of the library that `like` names.\n\n"
                  "It is complete on return, and cannot be captured.");
  define<to_bytes>(module, "to_bytes(src, stream=None)", "`to_host`, into bytes.");
  define<download_leaves>(module, "download_leaves(pairs, stream)", "`to_host_async` with `out`.");
  define<start_download>(module,
                         "start_download(srcs, stream, like, keep_ties, least_snapshot_bytes)",
                         "The part of `to_host_async` that runs during the call.");
}

}  // namespace bindings
