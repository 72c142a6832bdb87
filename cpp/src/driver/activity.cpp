#include "driver/devices.hpp"

#include "driver/api.hpp"
#include "support/basics.hpp"

#include <dlfcn.h>

#include <array>

namespace streamcopy::detail {
namespace {

/// Its calls return zero for success.
class nvml {
 public:
  nvml() {
    const char* name = driver().simulated ? driver().library.c_str() : "libnvidia-ml.so.1";
    void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) return;
    const auto start = reinterpret_cast<int (*)()>(dlsym(library, "nvmlInit_v2"));
    if (start == nullptr || start() != 0) return;
    find_ = reinterpret_cast<decltype(find_)>(dlsym(library, "nvmlDeviceGetHandleByPciBusId_v2"));
    rates_ = reinterpret_cast<decltype(rates_)>(dlsym(library, "nvmlDeviceGetUtilizationRates"));
  }

  [[nodiscard]] activity of(int device) const {
    std::array<char, 32> bus{};
    cu().DeviceGetPCIBusId(bus.data(), static_cast<int>(bus.size()), device);
    void* handle = nullptr;
    std::array<unsigned, 2> percent{};  // Of the time, for kernels and for memory.
    if (find_ == nullptr || rates_ == nullptr || find_(bus.data(), &handle) != 0 ||
        rates_(handle, percent.data()) != 0) {
      return activity::unknown;
    }
    return percent[0] == 0 ? activity::idle : activity::busy;
  }

 private:
  int (*find_)(const char*, void**){};
  int (*rates_)(void*, unsigned*){};
};

}  // namespace

activity recent_activity() {
  for (int device = 0; device < driver().device_count; ++device) {
    unsigned flags = 0;
    int in_use = 0;
    cu().DevicePrimaryCtxGetState(device, &flags, &in_use);
    if (in_use == 0) continue;
    if (const activity seen = immortal<nvml>().of(device); seen != activity::idle) return seen;
  }
  return activity::idle;
}

}  // namespace streamcopy::detail
