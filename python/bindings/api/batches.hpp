#pragma once

#include "api/call.hpp"

// What the functions for many pieces share.
namespace bindings {

/// Whether a function queues its work or only says which route it would take.
enum class mode : std::uint8_t { run, explain };

inline constexpr const char* explain_doc =
    "Say which route the copy would take, and why. It queues nothing.";

inline follow ordering_for(mode how, py::handle wait_producer = {}) {
  const follow asked = to_ordering(wait_producer);
  return how == mode::run ? asked : follow::nothing;
}

inline sc::kernel_use to_kernel_use(py::handle use_kernel) {
  if (omitted(use_kernel)) return sc::kernel_use::automatic;
  return to_bool(use_kernel, {"use_kernel"}) ? sc::kernel_use::always : sc::kernel_use::never;
}

/// A list of operands. It keeps the objects alive while they are looked at.
struct operand_list {
  py::tuple objects;
  std::vector<operand> all;

  operand_list(py::handle given, const char* name) : objects{items_of(given, name)} {
    all.reserve(objects.size());
    for (const py::handle each : objects) {
      check_signals_at(all.size());
      all.emplace_back(each, label{name, std::ssize(all)});
    }
  }

  operand_list(call& current, py::handle given, const char* name) : operand_list{given, name} {
    for (const operand& each : all) current.offer(each);
  }

  std::vector<sc::view> add_to(call& current, use how) {
    std::vector<sc::view> views;
    views.reserve(all.size());
    for (auto& each : all) {
      check_signals_at(views.size());
      current.add(each, how);
      views.push_back(each.view());
    }
    return views;
  }
};

/// Runs or explains `work(stream, options)`.
template <class Work>
py::object finish(mode how, call& current, sc::batch_options options, Work work) {
  if (how == mode::run) {
    return current.start(
        [&](const call_terms& terms) { return work(terms.stream, terms.for_batch(options)); });
  }
  sc::plan answer;
  options.explain_only = &answer;
  current.look([&](sc::stream_ref stream) { return work(stream, options); });
  return make_plan(answer);
}

/// Whether an object can be read as it is, which spares a call into Python.
inline bool is_native_integer_vector(py::handle given) {
  if (!py::isinstance<py::array>(given)) return false;
  const auto array = py::reinterpret_borrow<py::array>(given);
  const auto dtype = array.dtype();
  return array.ndim() == 1 && (dtype.kind() == 'i' || dtype.kind() == 'u') &&
         dtype.byteorder() != '>';
}

}  // namespace bindings
