#include "api/row_sides.hpp"

namespace bindings {
namespace {

py::object to_index(py::handle given, const char* name) {
  if (device_array::from(given) != nullptr || is_native_integer_vector(given)) return share(given);
  return invoke(imported("streamcopy._interop.operands", "to_index"), given, py::str{name});
}

/// A list of numbers, or of lists, is for NumPy to convert.
bool is_list_of_arrays(py::handle given) {
  static const std::array protocols{interned("__dlpack__"), interned("__cuda_array_interface__")};
  if (!(PyList_Check(given.ptr()) || PyTuple_Check(given.ptr())) || py::len(given) == 0)
    return false;
  const py::object first = given[py::int_{0}];
  return std::ranges::any_of(protocols, [&](py::handle each) {
    return optional_attribute(py::type::handle_of(first), each) || optional_attribute(first, each);
  });
}

bool is_plain_bytes(const array_type& type) {
  return type.shape.size() == 1 && same_dtype(type.dtype, byte_dtype());
}

}  // namespace

index_argument::index_argument(py::handle given, const char* name) {
  if (omitted(given) || read_short_list(given)) return;
  object_ = to_index(given, name);
  operand_.emplace(object_, operand_name{name});
}

/// NumPy takes longer to convert one than the rest of a small call does.
bool index_argument::read_short_list(py::handle given) {
  if (!PyList_CheckExact(given.ptr()) || PyList_GET_SIZE(given.ptr()) > 64) return false;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(given.ptr()); ++i) {
    PyObject* item = PyList_GET_ITEM(given.ptr(), i);
    int overflow = 0;
    if (PyLong_CheckExact(item)) listed_.push_back(PyLong_AsLongLongAndOverflow(item, &overflow));
    if (!PyLong_CheckExact(item) || overflow != 0) return false;
  }
  for_core = {.data = listed_.data(), .count = listed_.size(), .pageable = true};
  return true;
}

void index_argument::offer_to(python_call& current) const {
  if (operand_) current.offer(*operand_);
}

void index_argument::add_to(python_call& current) {
  if (!operand_) return;
  operand& index = *operand_;
  current.add(index, use::read);
  const auto& [shape, dtype] = index.type;
  if ((dtype.kind() != 'i' && dtype.kind() != 'u') || dtype.byteorder() == '>') {
    raise(PyExc_TypeError, index.name, " is ", shown(dtype), "; pass integers");
  }
  if (shape.size() != 1) {
    raise(PyExc_ValueError, index.name, " has shape ", shown(to_tuple(shape)), "; pass one axis");
  }
  index.was_read = !index.on_device;
  for_core = {index.data,
              static_cast<std::size_t>(shape[0]),
              index.strides.empty() ? dtype.itemsize() : index.strides[0],
              static_cast<std::uint8_t>(dtype.itemsize()),
              dtype.kind() == 'i',
              index.on_device,
              index.buffer()};
}

row_side::row_side(py::handle array, const char* name, py::handle index, const char* index_name,
                   bool takes_lists)
    : name_{name}, stacked_{takes_lists && is_list_of_arrays(array)}, index_{index, index_name} {
  if (stacked_) {
    objects_ = items_of(array, name);
    layers_.reserve(objects_.size());
    for (const py::handle each : objects_) {
      check_signals_at(layers_.size());
      layers_.emplace_back(each, operand_name{name, layers_.size()});
    }
  } else {
    layers_.emplace_back(array, operand_name{name});
  }
}

void row_side::offer_to(python_call& current) const {
  for (const operand& each : layers_) current.offer(each);
  index_.offer_to(current);
}

void row_side::add_to(python_call& current, use how) {
  const array_type& common = first().type;
  for (operand& each : layers_) {
    current.add(each, how);
    require_same_dtype(first(), each);
    if (each.type.shape == common.shape) continue;
    raise(PyExc_ValueError, each.name, " has shape ", shown(to_tuple(each.type.shape)), " but ",
          first().name, " has ", shown(to_tuple(common.shape)),
          "; copy layers of different shapes in separate calls");
  }
  if (stacked_) shape_.push_back(std::ssize(layers_));
  shape_.append(common.shape.begin(), common.shape.end());
  if (shape_.empty()) raise(PyExc_ValueError, name_, " is 0-d, so it has no rows");
  index_.add_to(current);
}

std::size_t row_side::to_axis(py::handle given, const row_side& src) const {
  if (!given) return 0;
  const Py_ssize_t axis = PyNumber_AsSsize_t(to_integer(given, {"axis"}).ptr(), nullptr);
  for (const row_side* each : {this, &src}) {
    const Py_ssize_t count = std::ssize(each->shape_);
    if (axis >= -count && axis < count && (axis >= 0 || count == std::ssize(shape_))) continue;
    raise(imported("numpy.exceptions", "AxisError").ptr(), "axis is ", shown(given), " but ",
          each->name_, " has the shape ", shown(to_tuple(each->shape_)),
          each->stacked_ ? ", counting its layers" : "", "; pass 0 to ", count - 1);
  }
  return static_cast<std::size_t>(axis >= 0 ? axis : axis + std::ssize(shape_));
}

bool row_side::has_plain_rows() const {
  const operand& array = first();
  std::int64_t run_bytes = array.type.dtype.itemsize();
  for (std::size_t axis = array.strides.size(); !stacked_ && axis-- > 1;
       run_bytes *= shape_[axis]) {
    if (shape_[axis] != 1 && array.strides[axis] != run_bytes) return false;
  }
  return !stacked_;
}

sc::rows row_side::rows() {
  if (!has_plain_rows()) {
    raise(PyExc_ValueError, "the rows of ", name_, " are not contiguous; only the first axis may ",
          "have a pitch");
  }
  operand& array = layers_.front();
  return {array.data,
          static_cast<std::size_t>(shape_[0]),
          array.strides.empty() ? static_cast<std::ptrdiff_t>(type_after(0).nbytes())
                                : array.strides[0],
          index_.for_core,
          array.on_device,
          array.buffer(),
          &array.was_read};
}

sc::layered_rows row_side::layers() {
  views_.reserve(layers_.size());
  for (operand& each : layers_) {
    const extents& shape = each.type.shape;
    sc::view& made = views_.emplace_back(each.data, each.type.dtype.itemsize());
    made.dimensions.resize(shape.size());
    std::int64_t row_major = each.type.dtype.itemsize();
    for (std::size_t i = shape.size(); i-- > 0; row_major *= shape[i]) {
      made.dimensions[i] = {static_cast<std::size_t>(shape[i]),
                            each.strides.empty() ? row_major : each.strides[i]};
    }
    made.on_device = each.on_device;
    made.within = each.buffer();
    made.was_read = &each.was_read;
  }
  return {views_, stacked_, index_.for_core};
}

std::vector<sc::row_part> row_side::parts_of_row(std::size_t row_bytes) const {
  const auto of_one = written_parts(first());
  const auto record_bytes = static_cast<std::size_t>(first().type.dtype.itemsize());
  std::vector<sc::row_part> all;
  for (std::size_t at = 0; !of_one.empty() && at < row_bytes; at += record_bytes) {
    for (const auto& [offset, nbytes] : of_one) all.push_back({at + offset, nbytes});
  }
  return all;
}

array_type row_side::type_after(std::size_t axis) const {
  return {{shape_.begin() + static_cast<std::ptrdiff_t>(axis) + 1, shape_.end()},
          first().type.dtype};
}

std::size_t row_side::match(const row_side& src, std::size_t axis) const {
  const array_type to = type_after(axis);
  const array_type from = src.type_after(axis);
  const bool typed = !is_plain_bytes(to) && !is_plain_bytes(from);
  if (typed) require_same_dtype(first(), src.first());
  if (to.nbytes() != from.nbytes() || (typed && to.shape != from.shape)) {
    raise(PyExc_ValueError, "a row of src has shape ", shown(to_tuple(from.shape)), " (",
          from.nbytes(), " bytes) but a row of dst has ", shown(to_tuple(to.shape)), " (",
          to.nbytes(), " bytes); slice one to match");
  }
  return to.nbytes();
}

}  // namespace bindings
