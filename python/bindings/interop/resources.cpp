#include "interop/resources.hpp"

#include "runtime/release.hpp"

namespace bindings {
namespace {

constexpr const char* helpers = "streamcopy._rmm_memory";

class rmm_resource final : public sc::memory_resource {
 public:
  explicit rmm_resource(py::handle resource) : resource_{resource} {}

  void* allocate(std::size_t nbytes, sc::stream_ref stream) override {
    const gil_acquire held;
    const auto address = invoke(imported(helpers, "allocate"), resource_.get(), py::int_{nbytes},
                                py::int_{stream.integer()});
    return reinterpret_cast<void*>(to_unsigned(address, {"mr.allocate()"}));
  }

  void deallocate(void* data, std::size_t nbytes, sc::stream_ref idle) noexcept override {
    add_chore([resource = resource_, data, nbytes, idle] {
      try {
        const sc::use_device current{sc::device_of(idle)};
        invoke(imported(helpers, "deallocate"), resource.get(),
               py::int_{reinterpret_cast<std::uintptr_t>(data)}, py::int_{nbytes},
               py::int_{idle.integer()});
      } catch (...) {
        set_current_error();
        PyErr_WriteUnraisable(resource.get().ptr());
      }
    });
  }

 private:
  portable_reference resource_;
};

}  // namespace

std::shared_ptr<sc::memory_resource> to_resource(py::handle resource) {
  if (omitted(resource)) return {};
  if (!py::hasattr(resource, "allocate") || !py::hasattr(resource, "deallocate")) {
    raise(PyExc_TypeError, "mr is a ", Py_TYPE(resource.ptr())->tp_name,
          "; pass an RMM memory resource");
  }
  return std::make_shared<rmm_resource>(resource);
}

}  // namespace bindings
