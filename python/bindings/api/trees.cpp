#include "api/leaves.hpp"
#include "api/module.hpp"
#include "interop/pinned_arrays.hpp"

// The calls on trees whose arrays exist already, or are made to be filled later.
namespace bindings {
namespace {

py::object copy_leaves(py::handle pairs, py::handle stream, py::handle cast, py::handle read,
                       py::handle skipped) {
  const sc::batch_options options{to_read_mode(read)};
  python_call current{stream, producers::waited_for};
  const leaf_pairs paired{current, share(pairs), to_casting(cast), use::read};
  return with_skipped_paths(finish_batch<mode::run>(current, paired.views, options), skipped);
}

/// One allocation has them all, since each of its own would be rounded up.
py::object pinned_leaves(py::handle srcs) {
  constexpr std::size_t alignment = 256;
  python_call current{{}, producers::ignored};
  leaves from{srcs, "srcs"};
  from.offer_to(current);
  from.add_to(current, use::read);
  std::vector<std::size_t> offsets(from.size());
  std::size_t total = 0;
  for (std::size_t i = 0; i < from.size(); ++i) {
    if (from.is_repeat(i)) continue;
    offsets[i] = total;
    total += sc::detail::round_up(from.arrays[i].type.nbytes(), alignment);
    if (total >> 62 != 0) raise(PyExc_MemoryError, "tree has more bytes than memory can hold");
  }
  watch_pytorch_copies();
  py::array whole = new_pinned_array({{static_cast<std::int64_t>(total)}, byte_dtype()});
  py::list results;
  for (std::size_t i = 0; i < from.size(); ++i) {
    const source_array& each = from.arrays[i];
    auto* data = static_cast<std::byte*>(whole.mutable_data()) + offsets[i];
    results.append(from.is_repeat(i) ? py::object{results[from.firsts[i]]}
                                     : py::array{each.type.dtype, each.type.shape,
                                                 each.dense_strides, data, whole});
  }
  return results;
}

}  // namespace

void bind_trees(py::module_& module) {
  define<copy_leaves>(module, "copy_leaves(pairs, stream, cast, read, skipped)",
                      "`copy_batch` of the arrays of two trees.");
  define<pinned_leaves>(module, "pinned_leaves(srcs)",
                        "Pinned NumPy arrays with the shapes, layouts and ties of `srcs`.");
}

}  // namespace bindings
