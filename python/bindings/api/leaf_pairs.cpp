#include "api/leaf_pairs.hpp"

#include "interop/makers.hpp"

#include <numeric>

namespace bindings {
namespace {

enum pairs_field : std::uint8_t { dst_arrays, dst_names, src_arrays, src_names, extra_names };

/// Leaves out each None.
std::vector<operand> read_leaves(python_call& current, const py::list& arrays,
                                 const py::list& names) {
  std::vector<operand> all;
  all.reserve(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    check_signals_at(i);
    if (arrays[i].is_none()) continue;
    const char* name = PyUnicode_AsUTF8(py::object{names[i]}.ptr());
    if (name == nullptr) throw python_error{};
    current.offer(all.emplace_back(py::object{arrays[i]}, operand_name{name}));
  }
  return all;
}

/// For each operand, the position of the first that is the same view of the same memory.
std::vector<std::size_t> first_of_ties(std::span<operand> all) {
  std::vector<std::size_t> firsts(all.size());
  std::iota(firsts.begin(), firsts.end(), 0);
  for (const auto [first, later] : find_ties(as_sources(all))) firsts[later] = first;
  return firsts;
}

/// For a pair that matches. It needs no copy then.
bool is_the_same(const operand& dst, const operand& src) {
  return dst.data == src.data && dst.strides == src.strides &&
         same_dtype(dst.type.dtype, src.type.dtype);
}

/// All that differs between two trees.
class differences {
 public:
  template <class... Parts>
  void add(PyObject* type, const Parts&... parts) {
    if (type != PyExc_TypeError) type_ = type;
    text_ += message("\n  ", parts...);
  }

  void raise_if_any() const {
    if (!text_.empty()) raise(type_, "the trees differ, and nothing was copied:", text_);
  }

 private:
  PyObject* type_{PyExc_TypeError};
  std::string text_;
};

}  // namespace

leaf_pairs::leaf_pairs(python_call& current, py::handle given, casting cast, use reads)
    : fields{share(given)},
      dsts{read_leaves(current, fields[dst_arrays], fields[dst_names])},
      srcs{read_leaves(current, fields[src_arrays], fields[src_names])} {
  for (operand& each : dsts) current.add(each, use::write);
  for (operand& each : srcs) current.add(each, reads);
  const std::vector<std::size_t> firsts = first_of_ties(dsts);
  const py::list sources = fields[src_arrays];
  // Of several sources for tied destinations the last counts, as in PyTorch's `load_state_dict`.
  std::vector<operand*> source_of(dsts.size());
  differences found;
  for (std::size_t i = 0, next = 0; i < dsts.size(); ++i) {
    if (sources[i].is_none()) continue;
    operand& from = srcs[next++];
    if (operand* unused = std::exchange(source_of[firsts[i]], &from)) unused->was_read = true;
    if (const auto text = dtype_mismatch(dsts[i], from, cast)) found.add(PyExc_TypeError, *text);
    if (const auto text = shape_mismatch(dsts[i], from)) found.add(PyExc_ValueError, *text);
  }
  const py::list missing = fields[src_names];
  for (std::size_t i = 0; i < dsts.size(); ++i) {
    if (source_of[firsts[i]] != nullptr) continue;
    found.add(PyExc_ValueError, "there is no array at ", missing[i].cast<std::string>());
  }
  for (const py::handle each : py::list{fields[extra_names]}) {
    found.add(PyExc_ValueError, "there is no array at ", each.cast<std::string>());
  }
  found.raise_if_any();
  views.dsts.resize(dsts.size());
  views.srcs.resize(dsts.size());
  for (std::size_t i = 0; i < dsts.size(); ++i) {
    operand* from = source_of[i];
    if (from == nullptr || is_the_same(dsts[i], *from)) continue;
    views.dsts[i] = dsts[i].view();
    views.srcs[i] = from->view();
    views.complete(i, dsts[i], *from, cast);
  }
}

}  // namespace bindings
