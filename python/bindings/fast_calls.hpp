#pragma once

#include "dropped_memory.hpp"
#include "python.hpp"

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

  void add_to(py::module_& module, PyCFunction function);

 private:
  std::string name_;
  std::string doc_;
  std::vector<std::string> parameters_;
  std::size_t required_{};
  std::size_t most_positional_{};
  PyMethodDef definition_{};
};

template <auto Function>
struct fast_function;

template <class... Handles, py::object (*Function)(Handles...)>
struct fast_function<Function> {
  static inline signature* declared = nullptr;

  static PyObject* call(PyObject*, PyObject* const* arguments, Py_ssize_t count,
                        PyObject* keywords) {
    try {
      std::array<py::handle, sizeof...(Handles)> values{};
      declared->bind({arguments, static_cast<std::size_t>(count)}, keywords, values);
      ensure_started();
      settle_dropped_memory();
      return std::apply(Function, values).release().ptr();
    } catch (...) {
      set_current_error();
      return nullptr;
    }
  }
};

template <auto Function>
void define(py::module_& module, std::string_view declaration, const char* doc) {
  using wrapper = fast_function<Function>;
  wrapper::declared = new signature{declaration, doc};
  wrapper::declared->add_to(
      module, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&wrapper::call)));
}

}  // namespace bindings
