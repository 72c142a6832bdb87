#include "api/batches.hpp"
#include "api/module.hpp"

namespace bindings {
namespace {

py::array to_column(py::handle given, const char* name) {
  if (is_native_integer_vector(given)) {
    auto array = py::reinterpret_borrow<py::array>(given);
    const bool aligned = reinterpret_cast<std::uintptr_t>(array.data()) % 8 == 0;
    if (array.itemsize() == 8 && array.strides(0) == 8 && aligned) return array;
  }
  return invoke(imported("streamcopy._interop.operands", "to_column"), given, py::str{name});
}

py::tuple to_kept(py::handle keep) {
  if (PyTuple_Check(keep.ptr()) || PyList_Check(keep.ptr())) return items_of(keep, "keep");
  return invoke(imported("streamcopy._interop.operands", "to_kept"), keep);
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

  std::size_t operator[](std::size_t i) const noexcept {
    return static_cast<std::size_t>(first_[i * step_]);
  }

  void refuse_negative() const {
    const auto* found = std::find_if(first_, first_ + size(), [](auto each) { return each < 0; });
    if (found == first_ + size()) return;
    raise(PyExc_ValueError, name_, '[', found - first_, "] is ", *found, "; it cannot be negative");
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
  python_call current{stream, producers::ignored};
  const column dsts{dst_ptrs, "dst_ptrs"};
  const column srcs{src_ptrs, "src_ptrs"};
  const column nbytes{sizes, "sizes"};
  srcs.require_size(dsts.size());
  nbytes.require_size(dsts.size());
  const std::size_t count = dsts.size();
  std::vector<sc::piece> pieces;
  pieces.reserve(count);
  std::size_t all_bits = 0;
  while (pieces.size() < count) {
    const std::size_t first = pieces.size();
    if (first > 0 && PyErr_CheckSignals() != 0) throw python_error{};
    pieces.resize(std::min(count, first + 16384));
    for (std::size_t i = first; i < pieces.size(); ++i) {
      all_bits |= dsts[i] | srcs[i] | nbytes[i];
      pieces[i] = {reinterpret_cast<void*>(dsts[i]), reinterpret_cast<void*>(srcs[i]), nbytes[i]};
    }
  }
  if (static_cast<std::int64_t>(all_bits) < 0) {
    for (const column* each : {&dsts, &srcs, &nbytes}) each->refuse_negative();
  }
  const py::tuple kept = omitted(keep) ? py::tuple{} : to_kept(keep);
  for (const py::handle each : kept) current.offer(each);
  for (const py::handle each : kept) current.keep(each);
  return finish<How>(
      current, options, [&](auto on, auto& all) { return sc::explain_pointers(pieces, on, all); },
      [&](auto on, auto all) { return sc::copy_pointers(pieces, on, std::move(all)); });
}

}  // namespace

void bind_pointers(py::module_& module) {
  const std::string rest =
      "pointers(dst_ptrs, src_ptrs, sizes, stream=None, *, keep=(), use_kernel=None)";
  define<copy_pointers<mode::run>>(
      module, "copy_" + rest,
      "Copy between bare addresses, holding `keep`. It trusts you that no pieces overlap.");
  define<copy_pointers<mode::explain>>(module, "explain_" + rest, explain_doc);
}

}  // namespace bindings
