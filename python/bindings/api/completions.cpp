#include "api/module.hpp"
#include "api/transfers.hpp"

#include <pybind11/stl.h>
#include <sys/eventfd.h>

#include <mutex>

// What `await` is built on. The thread that finds a transfer done makes a descriptor readable,
// which needs neither the GIL nor the release thread.
namespace bindings {
namespace {

class completions : public std::enable_shared_from_this<completions> {
 public:
  completions() : descriptor_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)} {
    if (descriptor_ < 0) checked(PyErr_SetFromErrno(PyExc_OSError));
  }
  ~completions() { close(descriptor_); }
  completions(const completions&) = delete;
  completions& operator=(const completions&) = delete;

  [[nodiscard]] int descriptor() const noexcept { return descriptor_; }

  void watch(py::handle transfer, std::uint64_t token) {
    transfer_in(transfer).on_completion(
        [weak = weak_from_this(), token](const std::exception_ptr&) {
          if (const auto self = weak.lock()) self->add(token);
        });
  }

  std::vector<std::uint64_t> take() {
    const std::scoped_lock lock{mutex_};
    eventfd_t count = 0;
    eventfd_read(descriptor_, &count);
    return std::exchange(tokens_, {});
  }

 private:
  void add(std::uint64_t token) {
    const std::scoped_lock lock{mutex_};
    if (tokens_.empty()) eventfd_write(descriptor_, 1);
    tokens_.push_back(token);
  }

  int descriptor_;
  std::mutex mutex_;
  std::vector<std::uint64_t> tokens_;
};

}  // namespace

void bind_completions(py::module_& module) {
  py::class_<completions, std::shared_ptr<completions>>{module, "Completions"}
      .def(py::init())
      .def("fileno", &completions::descriptor)
      .def("watch", &completions::watch)
      .def("take", &completions::take);
}

}  // namespace bindings
