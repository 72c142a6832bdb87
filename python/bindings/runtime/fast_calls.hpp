#pragma once

#include "runtime/python.hpp"
#include "runtime/release.hpp"

#include <span>
#include <tuple>
#include <vector>

// pybind11 spends 0.3 to 0.8 us on a call with a keyword, a fifth of a small copy. The functions
// that move data use METH_FASTCALL instead.
namespace bindings {

/// A function's parameters, read from the text that `inspect.signature` also shows.
class signature {
 public:
  signature(std::string_view declaration, const char* doc);

  /// Leaves null what the caller omitted.
  void bind(std::span<PyObject* const> positional, PyObject* keywords,
            std::span<py::handle> values) const;

  /// As a function of a module, or as a method of a type.
  void add_to(py::handle scope, PyCFunction function);

 private:
  std::string name_;
  std::string doc_;
  std::vector<std::string> parameters_;
  std::vector<PyObject*> interned_;  // A keyword in the source is one of these objects.
  std::size_t required_{};
  std::size_t most_positional_{};
  PyMethodDef definition_{};
};

template <auto Function>
struct fast_function;

template <class... Handles, py::object (*Function)(Handles...)>
struct fast_function<Function> {
  static inline signature* declared = nullptr;

  template <bool IsMethod>
  static PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                        PyObject* keywords) {
    try {
      std::array<py::handle, sizeof...(Handles)> values{};
      if constexpr (IsMethod) values[0] = self;
      declared->bind({arguments, static_cast<std::size_t>(count)}, keywords,
                     std::span{values}.subspan(IsMethod ? 1 : 0));
      ensure_started();
      settle_dropped_buffers();
      return std::apply(Function, values).release().ptr();
    } catch (...) {
      set_current_error();
      return nullptr;
    }
  }
};

template <auto Function, bool IsMethod = false>
void define(py::handle scope, std::string_view declaration, const char* doc) {
  using wrapper = fast_function<Function>;
  wrapper::declared = new signature{declaration, doc};
  const auto untyped = reinterpret_cast<void (*)()>(&wrapper::template call<IsMethod>);
  wrapper::declared->add_to(scope, reinterpret_cast<PyCFunction>(untyped));
}

/// Its declaration starts with `$self, /`.
template <auto Function>
void define_method(py::handle type, std::string_view declaration, const char* doc) {
  define<Function, true>(type, declaration, doc);
}

}  // namespace bindings
