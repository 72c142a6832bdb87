#include "runtime/fast_calls.hpp"

#include <algorithm>

namespace bindings {

signature::signature(std::string_view declaration, const char* doc)
    : name_{declaration.substr(0, declaration.find('('))},
      doc_{message(declaration, "\n--\n\n", doc)} {
  std::istringstream words{std::string{declaration.substr(name_.size() + 1)}};
  bool keyword_only = false;
  for (std::string word; words >> word;) {
    if (word.find_first_of("$/)") == 0) continue;
    if (word.front() == '*') {
      keyword_only = true;
      continue;
    }
    parameters_.push_back(word.substr(0, word.find_first_of("=,)")));
    interned_.push_back(interned(parameters_.back().c_str()).ptr());
    if (!keyword_only && word.find('=') == std::string::npos) ++required_;
    if (!keyword_only) ++most_positional_;
  }
}

void signature::bind(std::span<PyObject* const> positional, PyObject* keywords,
                     std::span<py::handle> values) const {
  if (positional.size() > most_positional_) {
    raise(PyExc_TypeError, name_, "() takes at most ", most_positional_,
          " positional arguments but got ", positional.size());
  }
  std::ranges::copy(positional, values.begin());
  PyObject* const* keyword_values = positional.data() + positional.size();
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
    PyObject* keyword = PyTuple_GET_ITEM(keywords, i);
    auto found = std::ranges::find(interned_, keyword);
    if (found == interned_.end()) {
      found = std::ranges::find_if(
          interned_, [&](PyObject* each) { return PyUnicode_Compare(keyword, each) == 0; });
    }
    if (found == interned_.end()) {
      raise(PyExc_TypeError, name_, "() got the unexpected keyword argument ", shown(keyword));
    }
    py::handle& value = values[static_cast<std::size_t>(found - interned_.begin())];
    if (value) raise(PyExc_TypeError, name_, "() got two values for ", shown(keyword));
    value = keyword_values[i];
  }
  for (std::size_t i = positional.size(); i < required_; ++i) {
    if (!values[i]) raise(PyExc_TypeError, name_, "() lacks the argument '", parameters_[i], "'");
  }
}

void signature::add_to(py::handle scope, PyCFunction function) {
  definition_ = {name_.c_str(), function, METH_FASTCALL | METH_KEYWORDS, doc_.c_str()};
  scope.attr(name_.c_str()) =
      checked(PyType_Check(scope.ptr())
                  ? PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(scope.ptr()), &definition_)
                  : PyCFunction_NewEx(&definition_, nullptr, scope.attr("__name__").ptr()));
}

}  // namespace bindings
