#include "api/module.hpp"
#include "api/python_call.hpp"

namespace bindings {
namespace {

// The named tuples of `streamcopy._mem_ops`, in this order.
enum class op_kind : std::uint8_t { wait, write, reduce, barrier, flush };
constexpr std::array class_names{"WaitValue", "WriteValue", "AtomicReduction", "MemoryBarrier",
                                 "FlushRemoteWrites"};

std::optional<op_kind> kind_of(py::handle op) {
  static std::array<py::handle, class_names.size()> classes{};
  for (std::size_t i = 0; i < classes.size(); ++i) {
    if (!classes[i]) classes[i] = imported("streamcopy._mem_ops", class_names[i]).release();
    if (PyObject_TypeCheck(op.ptr(), reinterpret_cast<PyTypeObject*>(classes[i].ptr()))) {
      return static_cast<op_kind>(i);
    }
  }
  return {};
}

py::handle field(py::handle op, Py_ssize_t position) {
  PyObject* value = PyTuple_GetItem(op.ptr(), position);
  if (value == nullptr) throw python_error{};
  return value;
}

/// Turns operations into the core's, adding their targets to a call.
class operation_reader {
 public:
  explicit operation_reader(python_call& current) : call_{current} {}

  sc::mem_op read(py::handle op, operand_name name) {
    const auto kind = kind_of(op);
    if (!kind) {
      raise(PyExc_TypeError, name, " is ", shown(op), "; use WaitValue, WriteValue, ",
            "AtomicReduction, MemoryBarrier or FlushRemoteWrites");
    }
    if (kind == op_kind::flush) return sc::flush_remote_writes{};
    if (kind == op_kind::barrier) {
      const auto scope = to_choice(field(op, 0), {"system", "device"}, name, "has the scope");
      return sc::memory_barrier{static_cast<sc::barrier_scope>(scope)};
    }
    locate(field(op, 0), field(op, PyTuple_GET_SIZE(op.ptr()) - 1), name,
           kind == op_kind::wait ? use::watch : use::write);
    const std::uint64_t value = to_value(field(op, 1), name);
    if (kind == op_kind::write) return sc::write_value{target_, value};
    if (kind == op_kind::reduce) {
      const auto how = to_choice(field(op, 2), {"add", "and", "or"}, name, "has the op");
      return sc::atomic_reduction{target_, value, static_cast<sc::reduction>(how)};
    }
    const auto until =
        to_choice(field(op, 2), {">=", "==", "and", "nor"}, name, "has the condition");
    return sc::wait_value{target_, value, static_cast<sc::condition>(until),
                          to_bool(field(op, 3), name)};
  }

 private:
  void locate(py::handle target, py::handle dtype, operand_name name, use how) {
    std::optional<bool> wide;
    if (!dtype.is_none()) wide = to_choice(dtype, {"u32", "u64"}, name, "has the dtype") == 1;
    if (PyLong_Check(target.ptr()) ||
        (wide && PyIndex_Check(target.ptr()) != 0 && PySequence_Check(target.ptr()) == 0)) {
      if (!wide) raise(PyExc_TypeError, name, " has a bare address; add dtype='u32' or 'u64'");
      target_ = {reinterpret_cast<void*>(to_unsigned(target, name)), *wide};
      signed_ = false;
      last_ = {};
      return;
    }
    if (!target.is(last_) || how != last_access_) add_view(target, name, how);
    if (wide && *wide != target_.wide) {
      raise(PyExc_ValueError, name, " has the dtype ", shown(dtype), " but a target of ",
            target_.wide ? 64 : 32, " bits; leave the dtype out");
    }
  }

  void add_view(py::handle target, operand_name name, use how) {
    operand used{target, name};
    call_.add(used, how);
    used.require_writable();
    const auto& dtype = used.type.dtype;
    const auto width = static_cast<std::size_t>(dtype.itemsize());
    if ((dtype.kind() != 'i' && dtype.kind() != 'u') || width < 4 || dtype.byteorder() == '>') {
      raise(PyExc_TypeError, name, " has a target of ", shown(dtype),
            "; use 32- or 64-bit integers");
    }
    if (used.type.nbytes() != width) {
      raise(PyExc_ValueError, name, " has a target of ", used.type.nbytes() / width,
            " elements; pass a view of one, such as flags[i:i + 1]");
    }
    target_ = {used.data, width == 8};
    target_.within = used.buffer();
    signed_ = dtype.kind() == 'i';
    last_ = target;
    last_access_ = how;
  }

  /// The core checks that an unsigned value fits.
  [[nodiscard]] std::uint64_t to_value(py::handle value, operand_name name) const {
    if (!signed_) return to_unsigned(value, name);
    int overflow = 0;
    const auto number = PyLong_AsLongLongAndOverflow(to_integer(value, name).ptr(), &overflow);
    if (overflow != 0 || (!target_.wide && !std::in_range<std::int32_t>(number))) {
      raise(PyExc_ValueError, name, " has the value ", shown(value), ", which does not fit in int",
            target_.wide ? 64 : 32);
    }
    return target_.wide ? static_cast<std::uint64_t>(number) : static_cast<std::uint32_t>(number);
  }

  python_call& call_;
  sc::word target_{nullptr, false};
  bool signed_{};
  py::handle last_;
  use last_access_{};
};

py::object batch_mem_op(py::handle ops, py::handle stream) {
  if (kind_of(ops)) raise(PyExc_TypeError, "ops is one operation; put it in a list");
  const py::tuple given = items_of(ops, "ops");
  python_call current{stream, producers::ignored};
  if (omitted(stream)) {
    for (const py::handle each : given) {
      if (kind_of(each).value_or(op_kind::flush) < op_kind::barrier) current.offer(field(each, 0));
    }
  }
  operation_reader operations{current};
  std::vector<sc::mem_op> parsed;
  parsed.reserve(given.size());
  for (const py::handle each : given) {
    parsed.push_back(operations.read(each, {"ops", parsed.size()}));
  }
  return current.start([&](core_arguments& terms) {
    return sc::batch_mem_op(parsed, terms.stream, std::move(terms.held));
  });
}

}  // namespace

void bind_mem_ops(py::module_& module) {
  define<batch_mem_op>(module, "batch_mem_op(ops, stream=None)",
                       "Queue waits, writes and reductions in order, holding their targets.\n\n"
                       "A bad or unsupported operation raises before anything is queued.");
}

}  // namespace bindings
