#include "api/batches.hpp"
#include "api/module.hpp"
#include "api/uploads.hpp"
#include "interop/records.hpp"
#include "interop/resources.hpp"
#include "runtime/fast_calls.hpp"

namespace bindings {
namespace {

template <mode How>
py::object copy_batch(py::handle dsts, py::handle srcs, py::handle stream, py::handle read,
                      py::handle use_kernel, py::handle wait_producer) {
  const sc::batch_options options{to_read_mode(read), to_kernel_use(use_kernel)};
  call current{stream, ordering_for(How, wait_producer)};
  operand_list to{current, dsts, "dsts"};
  operand_list from{current, srcs, "srcs"};
  view_pairs pairs{to.add_to(current, use::write), from.add_to(current, use::read)};
  // If the lengths differ, the core says so.
  for (std::size_t i = 0; i < to.all.size() && to.all.size() == from.all.size(); ++i) {
    require_match(to.all[i], from.all[i]);
    if (const auto parts = written_parts(to.all[i]); !parts.empty()) {
      pairs.dsts[i] = pairs.srcs[i] = {};
      pairs.add_parts(to.all[i], from.all[i], parts);
    }
  }
  return finish(How, current, options, [&](sc::stream_ref handle, sc::batch_options complete) {
    return sc::copy_batch(pairs.dsts, pairs.srcs, handle, std::move(complete));
  });
}

py::object to_device_batch(py::handle srcs, py::handle stream, py::handle read, py::handle resource,
                           py::handle like) {
  if (wants_library(like, resource)) return to_device_batch_like(srcs, stream, read, like);
  const auto when = to_read_mode(read);
  call current{stream, follow::producers};
  operand_list from{current, srcs, "srcs"};
  const auto sources = from.add_to(current, use::read);
  const sc::allocation_options memory{to_resource(resource),
                                      sources.empty() ? std::nullopt : from.all[0].device};
  std::vector<sc::buffer> results;
  current.run([&](const call_terms& terms) {
    auto made = sc::to_device_batch(sources, terms.stream, {terms.for_copy(when), memory});
    results = std::move(made.results);
    return std::move(made.done);
  });
  py::list arrays{results.size()};
  for (std::size_t i = 0; i < results.size(); ++i) {
    arrays[i] = current.make_result(std::move(results[i]), std::move(from.all[i].type));
  }
  return arrays;
}

}  // namespace

void bind_batches(py::module_& module) {
  const std::string rest =
      "batch(dsts, srcs, stream=None, *, read='auto', use_kernel=None, wait_producer=True)";
  define<copy_batch<mode::run>>(
      module, "copy_" + rest,
      "Copy independent pairs in no fixed order, under one guard and with the promises of `copy`.");
  define<copy_batch<mode::explain>>(module, "explain_" + rest, explain_doc);
  define<to_device_batch>(
      module, "to_device_batch(srcs, stream=None, *, read='auto', mr=None, like=None)",
      "Copy into new DeviceArrays that share one allocation, or with `like` into "
      "separate arrays.");
}

}  // namespace bindings
