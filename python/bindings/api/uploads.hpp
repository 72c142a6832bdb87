#pragma once

#include "runtime/python.hpp"

// `to_device` and `to_device_batch` with `like`.
namespace bindings {

inline bool wants_library(py::handle like, py::handle resource) {
  if (omitted(like)) return false;
  if (!omitted(resource)) {
    raise(PyExc_TypeError, "like and mr both say who allocates the result; pass one of them");
  }
  return true;
}

py::object to_device_like(py::handle src, py::handle stream, py::handle read, py::handle like);
py::object to_device_batch_like(py::handle srcs, py::handle stream, py::handle read,
                                py::handle like);

}  // namespace bindings
