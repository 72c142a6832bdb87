#pragma once

#include "runtime/python.hpp"

#include <structmember.h>

#include <memory>
#include <vector>

namespace bindings {

/// A type that can be part of a reference cycle. `finalize` runs once, when the collector finds an
/// instance unreachable and before it clears any object.
template <class T>
concept collectable = requires(T& self, visitproc visit) {
  self.traverse(visit, nullptr);
  self.finalize();
  self.can_be_in_a_cycle();
};

/// A Python type whose instances contain a `T`. Making and unwrapping one takes a few nanoseconds,
/// where `py::class_` keeps a registry. pybind11 still provides the methods.
template <class T>
class native_type {
 public:
  /// Without `construct`, Python code cannot make one.
  static void create(py::module_& module, const char* qualified_name, const char* doc,
                     newfunc construct = nullptr) {
    static std::array<PyMemberDef, 2> members{
        {{"__weaklistoffset__", T_PYSSIZET, offsetof(instance, weak_references), READONLY, nullptr},
         {}}};
    std::vector<PyType_Slot> slots{{Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                                   {Py_tp_members, members.data()},
                                   {Py_tp_doc, const_cast<char*>(doc)}};
    if (construct != nullptr) slots.push_back({Py_tp_new, reinterpret_cast<void*>(construct)});
    unsigned flags = construct != nullptr ? 0 : Py_TPFLAGS_DISALLOW_INSTANTIATION;
    if constexpr (collectable<T>) {
      const traverseproc traverse = [](PyObject* object, visitproc visit, void* argument) {
        return value_of(object)->traverse(visit, argument);
      };
      const destructor finalize = [](PyObject* object) { value_of(object)->finalize(); };
      slots.push_back({Py_tp_traverse, reinterpret_cast<void*>(traverse)});
      slots.push_back({Py_tp_finalize, reinterpret_cast<void*>(finalize)});
      flags |= Py_TPFLAGS_HAVE_GC;
    }
    slots.push_back({});
    PyType_Spec spec{qualified_name, sizeof(instance), 0, flags, slots.data()};
    const py::handle made = checked(PyType_FromSpec(&spec)).release();
    type_ = reinterpret_cast<PyTypeObject*>(made.ptr());
    module.attr(made.attr("__name__")) = made;
  }

  template <class... Arguments>
  static py::object make(Arguments&&... arguments) {
    static_assert(std::is_nothrow_constructible_v<T, Arguments...>);
    auto* made = collectable<T> ? PyObject_GC_New(instance, type_) : PyObject_New(instance, type_);
    auto result = checked(reinterpret_cast<PyObject*>(made));
    made->weak_references = nullptr;
    std::construct_at(value_of(result), std::forward<Arguments>(arguments)...);
    if constexpr (collectable<T>) {
      if (value_of(result)->can_be_in_a_cycle()) PyObject_GC_Track(made);
    }
    return result;
  }

  /// Null for an object of another type.
  static T* from(py::handle object) noexcept {
    return Py_TYPE(object.ptr()) == type_ ? value_of(object) : nullptr;
  }

  static py::handle type() { return reinterpret_cast<PyObject*>(type_); }

  static T& self(py::handle object) {
    if (Py_TYPE(object.ptr()) != type_) raise(PyExc_TypeError, "self is no ", type_->tp_name);
    return *value_of(object);
  }

  template <class Function, class... Extra>
  static void method(const char* name, Function function, const Extra&... extra) {
    type().attr(name) = py::cpp_function{function, py::name{name}, py::is_method{type()}, extra...};
  }

  template <class Getter>
  static void property(const char* name, Getter get, const char* doc) {
    const py::cpp_function getter{[get](py::handle object) { return get(self(object)); }};
    type().attr(name) = imported("builtins", "property")(getter, py::none{}, py::none{}, doc);
  }

 private:
  struct instance {
    PyObject head;
    PyObject* weak_references;
    alignas(T) std::array<std::byte, sizeof(T)> storage;
  };

  static T* value_of(py::handle object) noexcept {
    return reinterpret_cast<T*>(reinterpret_cast<instance*>(object.ptr())->storage.data());
  }

  static void destroy(PyObject* object) {
    if constexpr (collectable<T>) PyObject_GC_UnTrack(object);
    if (reinterpret_cast<instance*>(object)->weak_references != nullptr) {
      PyObject_ClearWeakRefs(object);
    }
    std::destroy_at(value_of(object));
    (collectable<T> ? PyObject_GC_Del : PyObject_Free)(object);
    type().dec_ref();
  }

  static inline PyTypeObject* type_ = nullptr;
};

}  // namespace bindings
