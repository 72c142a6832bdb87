#include "call.hpp"
#include "fast_calls.hpp"
#include "module.hpp"

namespace bindings {
namespace {

/// Whether a function queues its work or only says which route it would take.
enum class mode : std::uint8_t { run, explain };

constexpr follow ordering_for(mode how) noexcept {
  return how == mode::run ? follow::producer : follow::allocation;
}

sc::kernel_use to_kernel_use(py::handle use_kernel) {
  if (omitted(use_kernel)) return sc::kernel_use::automatic;
  return to_bool(use_kernel, {"use_kernel"}) ? sc::kernel_use::always : sc::kernel_use::never;
}

/// Turns `work(stream, options)` into work for `call::run`.
template <class Work>
auto with_options(sc::batch_options options, Work work) {
  return [options = std::move(options), work](sc::stream_ref stream, const sc::owner& held,
                                              std::span<const sc::dependency> after) {
    sc::batch_options complete = options;
    complete.held = held;
    complete.after = after;
    return work(stream, std::move(complete));
  };
}

template <class Work>
py::object finish(mode how, call& current, sc::batch_options options, Work work) {
  if (how == mode::run) return current.start(with_options(std::move(options), work));
  sc::plan answer;
  options.explain_only = &answer;
  without_gil([&, handle = current.stream().handle] { work(handle, options); });
  return make_plan(answer);
}

/// A list of operands. It keeps the objects alive while they are looked at.
struct operand_list {
  py::tuple objects;
  std::vector<operand> all;

  operand_list(call& current, py::handle given, const char* name) : objects{items_of(given, name)} {
    all.reserve(objects.size());
    for (const py::handle each : objects) {
      current.offer(all.emplace_back(each, label{name, std::ssize(all)}));
    }
  }

  std::vector<sc::view> add_to(call& current, use how) {
    std::vector<sc::view> views;
    views.reserve(all.size());
    for (auto& each : all) {
      current.add(each, how);
      views.push_back(each.view());
    }
    return views;
  }
};

template <mode How>
py::object copy_batch(py::handle dsts, py::handle srcs, py::handle stream, py::handle read,
                      py::handle use_kernel) {
  const sc::batch_options options{to_read_mode(read), to_kernel_use(use_kernel)};
  call current{stream, ordering_for(How)};
  operand_list to{current, dsts, "dsts"};
  operand_list from{current, srcs, "srcs"};
  const auto targets = to.add_to(current, use::write);
  const auto sources = from.add_to(current, use::read);
  if (to.all.size() == from.all.size()) {  // If not, the core says so.
    for (std::size_t i = 0; i < to.all.size(); ++i) require_match(to.all[i], from.all[i]);
  }
  return finish(How, current, options, [&](sc::stream_ref handle, sc::batch_options complete) {
    return sc::copy_batch(targets, sources, handle, std::move(complete));
  });
}

py::object to_device_batch(py::handle srcs, py::handle stream, py::handle read,
                           py::handle resource) {
  constexpr std::size_t alignment = 256;
  const sc::batch_options options{.read = to_read_mode(read), .padded_destinations = true};
  call current{stream, follow::producer};
  operand_list from{current, srcs, "srcs"};
  const auto sources = from.add_to(current, use::read);
  const auto padded = [](const sc::view& each) {
    return (each.nbytes() + alignment - 1) / alignment * alignment;
  };
  std::size_t total = 0;
  for (const auto& each : sources) {
    if (__builtin_add_overflow(total, padded(each), &total)) throw std::bad_alloc{};
  }

  const auto memory = allocate(total, current.stream(), resource);
  py::tuple arrays{sources.size()};
  std::vector<sc::view> targets;
  targets.reserve(sources.size());
  for (std::size_t i = 0, offset = 0; i < sources.size(); offset += padded(sources[i++])) {
    device_memory part = memory;
    part.address = sources[i].nbytes() > 0 ? memory.address + offset : nullptr;
    targets.emplace_back(part.address, sources[i].nbytes());
    arrays[i] = device_array::make(std::move(part), std::move(from.all[i].type), current.stream());
  }
  current.add_result(arrays, memory);
  const auto filled =
      current.run(with_options(options, [&](sc::stream_ref handle, sc::batch_options complete) {
        return sc::copy_batch(targets, sources, handle, std::move(complete));
      }));
  for (const py::handle each : arrays) device_array::from(each)->record_first_value(filled);
  return py::list{arrays};
}

/// Whether an object can be read as it is, which spares a call into Python.
bool is_native_integer_vector(py::handle given) {
  if (!py::isinstance<py::array>(given)) return false;
  const auto array = py::reinterpret_borrow<py::array>(given);
  const auto dtype = array.dtype();
  return array.ndim() == 1 && (dtype.kind() == 'i' || dtype.kind() == 'u') &&
         dtype.byteorder() != '>';
}

py::array to_column(py::handle given, const char* name) {
  if (is_native_integer_vector(given)) {
    auto array = py::reinterpret_borrow<py::array>(given);
    const bool aligned = reinterpret_cast<std::uintptr_t>(array.data()) % 8 == 0;
    if (array.itemsize() == 8 && array.strides(0) == 8 && aligned) return array;
  }
  return invoke(imported("streamcopy._operands", "to_column"), given, py::str{name});
}

py::object to_index(py::handle given, const char* name) {
  if (device_array::from(given) != nullptr || is_native_integer_vector(given)) return share(given);
  return invoke(imported("streamcopy._operands", "to_index"), given, py::str{name});
}

py::tuple to_kept(py::handle keep) {
  if (PyTuple_Check(keep.ptr()) || PyList_Check(keep.ptr())) return items_of(keep, "keep");
  return invoke(imported("streamcopy._operands", "to_kept"), keep);
}

/// A column of the table for `copy_pointers`. One value stands for all of them.
class column {
 public:
  column(py::handle given, const char* name)
      : values_{to_column(given, name)},
        first_{static_cast<const std::int64_t*>(values_.data())},
        step_{values_.ndim() == 0 ? 0U : 1U},
        name_{name} {}

  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(values_.size()); }

  void require_size(std::size_t count) const {
    if (step_ == 0 || size() == count) return;
    raise(PyExc_ValueError, "dst_ptrs has ", count, " pieces but ", name_, " has ", size(),
          "; pass one for each");
  }

  std::size_t operator[](std::size_t i) const {
    const std::int64_t value = first_[i * step_];
    if (value < 0)
      raise(PyExc_ValueError, name_, '[', i, "] is ", value, "; it cannot be negative");
    return static_cast<std::size_t>(value);
  }

 private:
  py::array values_;
  const std::int64_t* first_;
  std::size_t step_;
  const char* name_;
};

template <mode How>
py::object copy_pointers(py::handle dst_ptrs, py::handle src_ptrs, py::handle sizes,
                         py::handle stream, py::handle keep, py::handle use_kernel) {
  const sc::batch_options options{.kernel = to_kernel_use(use_kernel)};
  call current{stream, follow::allocation};
  const column dsts{dst_ptrs, "dst_ptrs"};
  const column srcs{src_ptrs, "src_ptrs"};
  const column nbytes{sizes, "sizes"};
  srcs.require_size(dsts.size());
  nbytes.require_size(dsts.size());
  std::vector<sc::piece> pieces(dsts.size());
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    pieces[i] = {reinterpret_cast<void*>(dsts[i]), reinterpret_cast<void*>(srcs[i]), nbytes[i]};
  }
  if (!omitted(keep)) {
    const py::tuple kept = to_kept(keep);
    for (const py::handle each : kept) current.offer(each);
    for (const py::handle each : kept) current.keep(each);
  }
  return finish(How, current, options, [&](sc::stream_ref handle, sc::batch_options complete) {
    return sc::copy_pointers(pieces, handle, std::move(complete));
  });
}

/// One side of `copy_rows`.
class row_side {
 public:
  row_side(py::handle array, const char* name, py::handle index, const char* index_name)
      : array_{array, {name}} {
    if (omitted(index)) return;
    index_object_ = to_index(index, index_name);
    index_.emplace(index_object_, label{index_name});
  }

  void offer_to(call& current) const {
    current.offer(array_);
    if (index_) current.offer(*index_);
  }

  sc::rows add_to(call& current, use how) {
    current.add(array_, how);
    const auto& shape = array_.type.shape;
    if (shape.empty()) raise(PyExc_ValueError, array_.name, " is 0-d, so it has no rows");
    row_ = {{shape.begin() + 1, shape.end()}, array_.type.dtype};
    std::int64_t run_bytes = row_.dtype.itemsize();
    for (std::size_t axis = array_.strides.size(); axis-- > 1; run_bytes *= shape[axis]) {
      if (shape[axis] == 1 || array_.strides[axis] == run_bytes) continue;
      raise(PyExc_ValueError, "the rows of ", array_.name, " are not contiguous; only the first ",
            "axis may have a pitch");
    }
    return {array_.data, static_cast<std::size_t>(shape[0]),
            array_.strides.empty() ? static_cast<std::ptrdiff_t>(row_.nbytes()) : array_.strides[0],
            add_index(current), array_.on_device};
  }

  /// The bytes in a row, which both sides must agree on.
  [[nodiscard]] std::size_t match(const row_side& src) const {
    const bool typed = !plain_bytes() && !src.plain_bytes();
    if (typed) require_same_dtype(array_, src.array_);
    if (row_.nbytes() != src.row_.nbytes() || (typed && row_.shape != src.row_.shape)) {
      raise(PyExc_ValueError, "a row of src has shape ", shown(to_tuple(src.row_.shape)), " (",
            src.row_.nbytes(), " bytes) but a row of dst has ", shown(to_tuple(row_.shape)), " (",
            row_.nbytes(), " bytes); slice one to match");
    }
    return row_.nbytes();
  }

 private:
  [[nodiscard]] bool plain_bytes() const {
    return row_.shape.size() == 1 && same_dtype(row_.dtype, byte_dtype());
  }

  std::optional<sc::row_index> add_index(call& current) {
    if (!index_) return {};
    operand& index = *index_;
    current.add(index, use::read);
    const auto& [shape, dtype] = index.type;
    if ((dtype.kind() != 'i' && dtype.kind() != 'u') || dtype.byteorder() == '>') {
      raise(PyExc_TypeError, index.name, " is ", shown(dtype), "; pass integers");
    }
    if (shape.size() != 1) {
      raise(PyExc_ValueError, index.name, " has shape ", shown(to_tuple(shape)), "; pass one axis");
    }
    return sc::row_index{index.data, static_cast<std::size_t>(shape[0]),
                         index.strides.empty() ? dtype.itemsize() : index.strides[0],
                         static_cast<std::uint8_t>(dtype.itemsize()), dtype.kind() == 'i'};
  }

  operand array_;
  array_type row_;
  py::object index_object_;
  std::optional<operand> index_;
};

template <mode How>
py::object copy_rows(py::handle dst, py::handle src, py::handle stream, py::handle dst_index,
                     py::handle src_index, py::handle use_kernel) {
  const sc::batch_options options{.kernel = to_kernel_use(use_kernel)};
  call current{stream, ordering_for(How)};
  row_side to{dst, "dst", dst_index, "dst_index"};
  row_side from{src, "src", src_index, "src_index"};
  to.offer_to(current);
  from.offer_to(current);
  const sc::rows targets = to.add_to(current, use::write);
  const sc::rows sources = from.add_to(current, use::read);
  const std::size_t row_bytes = to.match(from);
  return finish(How, current, options, [&](sc::stream_ref handle, sc::batch_options complete) {
    return sc::copy_rows(targets, sources, row_bytes, handle, std::move(complete));
  });
}

}  // namespace

void bind_batches(py::module_& module) {
  const std::string batch = "batch(dsts, srcs, stream=None, *, read='auto', use_kernel=None)";
  const std::string rows =
      "rows(dst, src, stream=None, *, dst_index=None, src_index=None, use_kernel=None)";
  const std::string pointers =
      "pointers(dst_ptrs, src_ptrs, sizes, stream=None, *, keep=(), use_kernel=None)";
  const char* const explains = "Say which route the copy would take, and why. It queues nothing.";
  define<copy_batch<mode::run>>(
      module, "copy_" + batch,
      "Copy independent pairs in no fixed order, under one guard and with the promises of `copy`.");
  define<copy_rows<mode::run>>(
      module, "copy_" + rows,
      "Do dst[dst_index] = src[src_index]. Host indices are read before the call returns.\n\n"
      "A device index that is out of range skips its row, and `Transfer.wait` raises IndexError.");
  define<copy_pointers<mode::run>>(
      module, "copy_" + pointers,
      "Copy between bare addresses, holding `keep`. It trusts you that no pieces overlap.");
  define<copy_batch<mode::explain>>(module, "explain_" + batch, explains);
  define<copy_rows<mode::explain>>(module, "explain_" + rows, explains);
  define<copy_pointers<mode::explain>>(module, "explain_" + pointers, explains);
  define<to_device_batch>(module, "to_device_batch(srcs, stream=None, *, read='auto', mr=None)",
                          "Copy into new DeviceArrays that share one allocation.");
}

}  // namespace bindings
