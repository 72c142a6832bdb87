#include "api/batches.hpp"
#include "api/leaf_pairs.hpp"
#include "api/module.hpp"
#include "interop/makers.hpp"

// The calls on trees whose arrays exist already, or are made to be filled later.
namespace bindings {
namespace {

py::object copy_leaves(py::handle pairs, py::handle stream, py::handle cast, py::handle read) {
  const sc::batch_options options{to_read_mode(read)};
  python_call current{stream, producers::waited_for};
  const leaf_pairs leaves{current, pairs, to_casting(cast), use::read};
  return finish_batch<mode::run>(current, leaves.views, options);
}

/// One allocation has them all, since each of its own would be rounded up.
py::object pinned_leaves(py::handle srcs) {
  constexpr std::size_t alignment = 256;
  python_call current{{}, producers::ignored};
  operand_list from{current, srcs, "srcs"};
  for (operand& each : from.all) current.add(each, use::read);
  const std::vector<source_array> sources = as_sources(from.all);
  std::vector<std::optional<std::size_t>> firsts(sources.size());
  for (const auto [first, later] : find_ties(sources)) firsts[later] = first;
  std::vector<std::size_t> offsets(sources.size());
  std::size_t total = 0;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (firsts[i]) continue;
    offsets[i] = total;
    total += sc::detail::round_up(sources[i].type.nbytes(), alignment);
    if (total >> 62 != 0) raise(PyExc_MemoryError, "tree has more bytes than memory can hold");
  }
  py::array whole = new_pinned_array({{static_cast<std::int64_t>(total)}, byte_dtype()});
  py::list results;
  for (std::size_t i = 0; const source_array& each : sources) {
    auto* data = static_cast<std::byte*>(whole.mutable_data()) + offsets[i];
    const std::optional<std::size_t> first = firsts[i++];
    results.append(
        first ? py::object{results[*first]}
              : py::array{each.type.dtype, each.type.shape, each.dense_strides, data, whole});
  }
  return results;
}

}  // namespace

void bind_trees(py::module_& module) {
  define<copy_leaves>(module, "copy_leaves(pairs, stream, cast, read)",
                      "`copy_batch` of the arrays of two trees.");
  define<pinned_leaves>(module, "pinned_leaves(srcs)",
                        "Pinned NumPy arrays with the shapes, layouts and ties of `srcs`.");
}

}  // namespace bindings
