#pragma once

#include "support/basics.hpp"
#include "support/message.hpp"

#include <streamcopy/streamcopy.hpp>

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <initializer_list>

// Talking to the interpreter: its lock, its errors, and calls into it.
namespace bindings {

namespace py = pybind11;
namespace sc = streamcopy;
using sc::detail::immortal;
using sc::detail::immovable;
using sc::detail::message;
using sc::detail::operand_name;

/// Thrown when a Python exception is already set.
struct python_error {};

/// Runs a C API call that may drop the GIL. During shutdown, Python ends a daemon thread inside
/// such a call by unwinding its stack, which would run our destructors without the GIL. The thread
/// parks here instead.
template <class Call>
[[gnu::noinline]] auto or_park(Call call) {
  struct parking {
    volatile bool unwinding{true};
    ~parking() {
      while (unwinding) pause();
    }
  } spot;
  auto result = call();
  spot.unwinding = false;
  return result;
}

class gil_release : immovable {
 public:
  gil_release();
  ~gil_release();

 private:
  PyThreadState* outer_;
};

template <class Work>
auto without_gil(const Work& work) {
  const gil_release released;
  return work();
}

/// For code that the core calls back, on a thread that may or may not have the GIL.
class gil_acquire : immovable {
 public:
  gil_acquire();
  ~gil_acquire();

 private:
  PyThreadState* outer_;
  PyGILState_STATE before_;
};

/// Whether the interpreter is running and knows this thread. It needs no GIL.
[[nodiscard]] bool on_python_thread() noexcept;

/// Takes over a new reference, or throws the error that a null one stands for.
inline py::object checked(PyObject* result) {
  if (result == nullptr) throw python_error{};
  return py::reinterpret_steal<py::object>(result);
}

inline py::object share(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

template <class... Arguments>
py::object invoke(py::handle callable, const Arguments&... arguments) {
  const std::array<PyObject*, sizeof...(Arguments)> values{arguments.ptr()...};
  return checked(or_park(
      [&] { return PyObject_Vectorcall(callable.ptr(), values.data(), values.size(), nullptr); }));
}

/// Null if there is no such attribute.
py::object optional_attribute(py::handle object, py::handle name);

/// An attribute of a module, which is imported if need be.
py::object imported(const char* module, const char* name);

/// Clears the pending error if it is an `Exception`. A Ctrl-C or an exit is thrown on.
void ignore_exception();

/// Keeps a long loop that holds the GIL interruptible.
inline void check_signals_at(std::size_t step) {
  if (step % 16384 == 16383 && PyErr_CheckSignals() != 0) throw python_error{};
}

/// A string that is never freed.
inline py::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

/// A snapshot of any iterable, so that Python code cannot change it under us.
py::tuple items_of(py::handle iterable, const char* name);

/// An object's `repr`, cut short, for an error message.
std::string shown(py::handle object);

template <class... Parts>
[[noreturn, gnu::cold]] void raise(PyObject* type, const Parts&... parts) {
  PyErr_Clear();
  PyErr_SetString(type, message(parts...).c_str());
  throw python_error{};
}

inline bool omitted(py::handle argument) { return !argument || argument.is_none(); }

/// An integer, and no bool.
py::object to_integer(py::handle value, operand_name name);

/// The same, from 0 to 2**64 - 1.
std::uint64_t to_unsigned(py::handle value, operand_name name);

bool to_bool(py::handle value, operand_name name);

/// The position of a string among `choices`. `what` follows the name in the error.
std::size_t to_choice(py::handle value, std::initializer_list<const char*> choices,
                      operand_name name, const char* what = "is");

/// Sets the Python exception for the C++ one in flight.
void set_current_error() noexcept;

void install_interpreter_hooks();

/// Does the work of first use: the driver, the profile and the release thread.
void ensure_started();

/// Whether there is one device only, so that a default stream's handle identifies it.
[[nodiscard]] bool single_device() noexcept;

}  // namespace bindings
