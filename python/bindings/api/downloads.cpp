#include "api/batches.hpp"
#include "api/module.hpp"
#include "interop/makers.hpp"

// Copies into new host arrays.
namespace bindings {
namespace {

void refuse_capture(python_call& current, std::optional<int> device, const char* what) {
  if (!current.look([&](sc::stream_ref on) { return sc::is_capturing(on, device); })) return;
  raise(PyExc_ValueError, what, ", which cannot be captured in a graph; copy into a pinned_empty ",
        "array instead");
}

/// Fills the new pageable memory of `allocate(source)`, which gives an object and its address.
template <class Allocate>
py::object download(py::handle src, py::handle stream, bool keeps_layout, Allocate allocate) {
  python_call current{stream, producers::waited_for};
  current.stay_outside_captures();
  operand from{src, {"src"}};
  current.offer(from);
  current.add(from, use::read);
  refuse_capture(current, from.device, "to_host waits for the stream");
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
    return std::ranges::all_of(all, here) && nbytes <= sc::describe_device(device).free_bytes / 4;
  });
}

/// Returns a NumPy array and its wrapper for each source, the Transfer, and pairs of bytes on the
/// host and on the device that are still to be copied after it.
py::object start_download(py::handle srcs, py::handle stream, py::handle like,
                          py::handle least_snapshot_bytes) {
  maker_set makers{like, true};
  python_call current{stream, producers::waited_for};
  operand_list from{current, srcs, "srcs"};
  std::vector<source_array> sources;
  std::vector<sc::view> views(from.all.size());  // Empty for a source on the host.
  std::size_t nbytes = 0;
  std::optional<int> device;
  bool producer_unknown = false;
  for (operand& each : from.all) {
    check_signals_at(sources.size());
    current.add(each, use::read);
    const source_array& source = sources.emplace_back(each);
    maker& its = makers.of(source.kind);
    its.dtype_for(source);
    if (!each.is_on_a_gpu()) continue;
    nbytes += (views[sources.size() - 1] = source.bytes(its.keeps_layout())).nbytes();
    if (!device) device = each.device;
    producer_unknown = producer_unknown || !each.producer;
  }
  std::unique_ptr<sc::use_device> on_device;
  if (device && !single_device()) {
    on_device = without_gil([&] { return std::make_unique<sc::use_device>(*device); });
  }
  refuse_capture(current, device, "the result of to_host_async waits for the stream");
  if (producer_unknown) {
    for (const python_stream& each : current_streams(device)) current.wait_for(each.handle, device);
  }

  const bool snapshot = fits_a_snapshot(
      current, from.all, to_unsigned(least_snapshot_bytes, {"least_snapshot_bytes"}), nbytes);
  py::list results;
  std::vector<py::array> targets;
  std::vector<sc::view> dsts(views.size());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const source_array& source = sources[i];
    const maker& its = makers.of(source.kind);
    const bool pinned = views[i].nbytes() > 0 && !snapshot;
    py::array& bytes =
        targets.emplace_back((pinned ? new_pinned_array : new_host_array)(bytes_of(source)));
    const py::array result = shaped(bytes, source, its.keeps_layout());
    results.append(py::make_tuple(result, its.wrapper() ? its.wrapper() : py::handle{Py_None}));
    if (pinned) {
      current.keep(bytes);
      dsts[i] = {bytes.mutable_data(), views[i].nbytes()};
    } else if (views[i].nbytes() == 0 && result.size() > 0) {  // The host may change it next.
      const operand& read = from.all[i];
      const py::array values{source.type.dtype, source.type.shape, read.strides, read.data,
                             py::none{}};
      invoke(imported("numpy", "copyto"), result, values);
    }
  }

  auto [copies, done] = snapshot && nbytes > 0 ? current.upload(views) : sc::batch_upload{};
  if (!snapshot && nbytes > 0) {
    done = current.run([&](core_arguments& terms) {
      return sc::copy_batch(dsts, views, terms.stream, terms.for_batch({}));
    });
  }
  if (nbytes > 0) current.make_producers_wait();
  py::list later;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (copies[i].size() == 0) continue;
    later.append(py::make_tuple(targets[i],
                                current.make_result(std::move(copies[i]), bytes_of(sources[i]))));
  }
  return py::make_tuple(results, current.to_python(done), later);
}

}  // namespace

void bind_downloads(py::module_& module) {
  define<to_host>(module, "to_host(src, stream=None, *, like=None)",
                  "Copy into a new NumPy array, or one of the library that `like` names.\n\n"
                  "It is complete on return, and cannot be captured.");
  define<to_bytes>(module, "to_bytes(src, stream=None)", "`to_host`, into bytes.");
  define<start_download>(module, "start_download(srcs, stream, like, least_snapshot_bytes)",
                         "The part of `to_host_async` that runs during the call.");
}

}  // namespace bindings
