#include "api/module.hpp"
#include "interop/pinned_arrays.hpp"
#include "runtime/imports.hpp"

#include <pybind11/stl.h>

#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>

// Stands between PyTorch and `cudaMemcpyAsync`. It runs on any thread, and never takes the GIL.
namespace bindings {
namespace {

enum copy_kind : int { host_to_device = 1, device_to_host = 2 };  // NOLINT(performance-enum-size)

void* cuda_memcpy_async = nullptr;
std::atomic<std::size_t> least_upload_bytes{SIZE_MAX};
std::atomic<std::size_t> least_download_bytes{SIZE_MAX};

/// The time in it is that for which at least one copy was running.
struct copy_tally {
  using clock = std::chrono::steady_clock;

  std::mutex mutex;
  std::size_t count{};
  std::size_t nbytes{};
  std::size_t running{};
  clock::time_point since;
  clock::duration busy{};

  void begin() {
    const std::scoped_lock lock{mutex};
    if (running++ == 0) since = clock::now();
  }

  void end(std::size_t copied_bytes) {
    const std::scoped_lock lock{mutex};
    count += copied_bytes > 0 ? 1 : 0;
    nbytes += copied_bytes;
    if (--running == 0) busy += clock::now() - since;
  }
};

/// A tuning profile is read by Python code, which the main thread runs when it next can.
void ask_for_the_profile() {
  static std::atomic<bool> has_asked{false};
  if (has_asked.exchange(true) || Py_IsInitialized() == 0) return;
  const auto start = [](void*) {
    try {
      ensure_started();
    } catch (...) {
      set_current_error();
      if (PyErr_ExceptionMatches(PyExc_Exception) == 0) return -1;
      PyErr_WriteUnraisable(nullptr);
    }
    return 0;
  };
  has_asked = Py_AddPendingCall(start, nullptr) == 0;
}

/// A new tensor has no pages yet, and small ones take longer to fault in than the copy takes.
void ask_for_huge_pages(void* data, std::size_t nbytes) noexcept {
  constexpr std::size_t huge_page_bytes = 2 << 20;
  if (std::align(huge_page_bytes, huge_page_bytes, data, nbytes) == nullptr) return;
  madvise(data, nbytes - (nbytes % huge_page_bytes), MADV_HUGEPAGE);
}

/// After any failure, CUDA's own call does the whole copy, and reports what there is to report.
bool copy_if_faster(void* dst, const void* src, std::size_t nbytes, int kind,
                    sc::stream_ref stream) {
  copy_tally* tally = nullptr;
  std::size_t copied_bytes = 0;
  try {
    if (!sc::detail::wait_if_staging_gains(dst, src, nbytes, stream)) return false;
    ask_for_the_profile();
    (tally = &immortal<copy_tally>())->begin();
    if (kind == device_to_host) ask_for_huge_pages(dst, nbytes);
    sc::copy(dst, src, nbytes, stream).wait();
    copied_bytes = nbytes;
  } catch (const std::exception&) {
    copied_bytes = 0;
  }
  if (tally != nullptr) tally->end(copied_bytes);
  return copied_bytes > 0;
}

/// PyTorch guards its own pinned memory against reuse during a copy, and programs rely on that.
void hold_for_pytorch(const void* host, sc::stream_ref stream) {
  const sc::owner memory = pinned_memory_at(host);
  try {
    if (memory) sc::keep_alive(stream, memory);
  } catch (const std::exception&) {
    new sc::owner{memory};  // It leaks, as nothing says when the copy ends.
  }
}

int memcpy_for_pytorch(void* dst, const void* src, std::size_t nbytes, int kind,
                       std::uintptr_t handle) {
  const bool crosses = kind == host_to_device || kind == device_to_host;
  const auto stream = sc::stream_ref::from_integer(handle);
  const std::size_t least_bytes =
      kind == host_to_device ? least_upload_bytes : least_download_bytes;
  if (crosses && nbytes >= least_bytes && copy_if_faster(dst, src, nbytes, kind, stream)) {
    return 0;
  }
  const auto theirs =
      reinterpret_cast<decltype(&memcpy_for_pytorch)>(std::atomic_ref{cuda_memcpy_async}.load());
  const int status = theirs(dst, src, nbytes, kind, handle);
  if (crosses) hold_for_pytorch(kind == host_to_device ? src : dst, stream);
  return status;
}

/// Whether it worked, or nothing if the library is not loaded.
std::optional<bool> redirect_copies(std::string_view library) {
  const redirection outcome = redirect_import(
      library, "cudaMemcpyAsync", reinterpret_cast<void*>(&memcpy_for_pytorch), cuda_memcpy_async);
  if (outcome == redirection::library_not_loaded) return {};
  return outcome == redirection::done;
}

}  // namespace

void watch_pytorch_copies() {
  static const py::handle name = interned("torch.cuda");  // The libraries are loaded by then.
  static bool has_tried = false;
  if (has_tried || PyDict_GetItem(PyImport_GetModuleDict(), name.ptr()) == nullptr) return;
  has_tried = true;
  redirect_copies(imported("streamcopy._interop.torch_copies", "LIBRARY").cast<std::string>());
}

void bind_fast_copies(py::module_& module) {
  module.def("redirect_copies", &redirect_copies);
  module.def("take_copies", [](std::optional<std::pair<std::size_t, std::size_t>> least_bytes) {
    const auto [up, down] = least_bytes.value_or(std::pair{SIZE_MAX, SIZE_MAX});
    least_upload_bytes = std::max<std::size_t>(up, 1);
    least_download_bytes = std::max<std::size_t>(down, 1);
  });
  module.def("copies_taken", [] {
    auto& tally = immortal<copy_tally>();
    const std::scoped_lock lock{tally.mutex};
    return std::tuple{tally.count, tally.nbytes, std::chrono::duration<double>{tally.busy}.count()};
  });
}

}  // namespace bindings
