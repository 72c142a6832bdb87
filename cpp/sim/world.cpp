#include "world.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace sim {
namespace {

int from_environment(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr && *text != '\0' ? static_cast<int>(std::strtol(text, nullptr, 10))
                                          : otherwise;
}

machine* build_world() {
  auto* made = new machine;
  made->version = from_environment("STREAMCOPY_SIM_VERSION", 13000);
  const int devices = from_environment("STREAMCOPY_SIM_DEVICES", 1);
  for (int device = 0; device < devices; ++device) made->contexts.push_back({device, {}});
  made->attributes = {{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                       from_environment("STREAMCOPY_SIM_COMPUTE_MAJOR", 9)},
                      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
                      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 2},
                      {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1},
                      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
                      {CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, 0},
                      {CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, 0},
                      {CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, 1},
                      {CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1},
                      {CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS, 1},
                      {CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR, 1},
                      {CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES, 1}};
  using atomics = streamcopy::detail::atomic_params;
  if (made->version >= atomics::first_driver) made->attributes[atomics::device_attribute] = 1;
  constexpr int host_numa_mapping = 141;
  if (made->version >= 12090) made->attributes[host_numa_mapping] = 1;
  for (const char* name :
       {"fail_after", "fail_count", "fail_thread", "calls", "violations", "pinned_bytes",
        "device_bytes", "streams", "events", "contexts", "host_nodes", "registered_bytes", "drains",
        "logging", "trace_thread", "noise_permille", "link_bytes"}) {
    made->knobs[name] = 0;
  }
  made->knobs["pinned_limit"] = made->knobs["device_limit"] = 16LL << 30;
  made->knobs["peer_access"] = 1;
  return made;
}

void inject_fault() {
  auto& all = world();
  const auto thread = static_cast<std::uint64_t>(all.knob("fail_thread"));
  if (thread != 0 && thread != this_thread().serial) return;
  ++all.knob("calls");
  if (all.knob("fail_count") == 0 || all.knob("fail_after")-- > 0) return;
  --all.knob("fail_count");
  throw refusal{CUDA_ERROR_UNKNOWN};
}

struct error_name {
  CUresult code;
  const char* name;
};

#define SIM_ERROR(name) \
  error_name { name, #name }
constexpr std::array error_names{SIM_ERROR(CUDA_SUCCESS),
                                 SIM_ERROR(CUDA_ERROR_INVALID_VALUE),
                                 SIM_ERROR(CUDA_ERROR_OUT_OF_MEMORY),
                                 SIM_ERROR(CUDA_ERROR_NO_DEVICE),
                                 SIM_ERROR(CUDA_ERROR_INVALID_DEVICE),
                                 SIM_ERROR(CUDA_ERROR_INVALID_CONTEXT),
                                 SIM_ERROR(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED),
                                 SIM_ERROR(CUDA_ERROR_INVALID_HANDLE),
                                 SIM_ERROR(CUDA_ERROR_ILLEGAL_STATE),
                                 SIM_ERROR(CUDA_ERROR_NOT_READY),
                                 SIM_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS),
                                 SIM_ERROR(CUDA_ERROR_ASSERT),
                                 SIM_ERROR(CUDA_ERROR_LAUNCH_FAILED),
                                 SIM_ERROR(CUDA_ERROR_NOT_SUPPORTED),
                                 SIM_ERROR(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
                                 SIM_ERROR(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
                                 SIM_ERROR(CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
                                 SIM_ERROR(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT),
                                 SIM_ERROR(CUDA_ERROR_CAPTURED_EVENT),
                                 SIM_ERROR(CUDA_ERROR_UNKNOWN)};

CUresult get_error_name(CUresult code, const char** name) {
  const auto* found = std::ranges::find(error_names, code, &error_name::code);
  *name = found != error_names.end() ? found->name : nullptr;
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult get_error_string(CUresult, const char** text) {
  *text = "reported by the simulator";
  return CUDA_SUCCESS;
}

symbols all_symbols() {
  symbols all{{"cuGetErrorName", 6000, reinterpret_cast<void*>(get_error_name)},
              {"cuGetErrorString", 6000, reinterpret_cast<void*>(get_error_string)}};
  for (auto* group :
       {device_symbols, memory_symbols, mapping_symbols, registration_symbols, stream_symbols,
        copy_symbols, graph_symbols, kernel_symbols, mem_op_symbols}) {
    std::ranges::copy(group(), std::back_inserter(all));
  }
  return all;
}

}  // namespace

machine& world() {
  static machine* const instance = build_world();  // Never destroyed: the engine outlives `main`.
  return *instance;
}

thread_state& this_thread() {
  thread_local thread_state state{};
  if (state.serial == 0) state.serial = world().next_id++;
  return state;
}

void violation(const char* what) {
  ++world().knob("violations");
  std::fprintf(stderr, "streamcopy simulator: %s\n", what);
}

void log_call(const char* name, std::size_t nbytes, unsigned flags) {
  if (world().knob("logging") == 0) return;
  world().log.push_back(std::string{name} + ' ' + std::to_string(nbytes) + ' ' +
                        std::to_string(flags));
}

void begin_call(const void* address, bool needs_healthy_context) {
  if (std::cmp_equal(world().knob("trace_thread"), this_thread().serial)) {
    const symbols all = all_symbols();
    world().log.push_back(std::string{std::ranges::find(all, address, &symbol::address)->name} +
                          " 0 0");
  }
  if (this_thread().is_engine) violation("a driver callback called CUDA");
  inject_fault();
  require(!needs_healthy_context || world().sticky_error == CUDA_SUCCESS, world().sticky_error);
}

}  // namespace sim

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))

/// Like the driver, it answers with the newest version of a symbol that is not above `version`.
SIM_EXPORT CUresult cuGetProcAddress_v2(const char* symbol, void** pfn, int cudaVersion, cuuint64_t,
                                        CUdriverProcAddressQueryResult*) {
  int best = 0;
  *pfn = nullptr;
  for (const auto& each : sim::all_symbols()) {
    if (std::strcmp(each.name, symbol) != 0 || each.version <= best ||
        each.version > std::min(cudaVersion, sim::world().version)) {
      continue;
    }
    best = each.version;
    *pfn = each.address;
  }
  return CUDA_SUCCESS;
}

/// Returns a knob's value, or -1 for an unknown name, and then sets it if `write` is not zero.
SIM_EXPORT long long streamcopy_sim_control(const char* name, int write, long long value) {
  auto& all = sim::world();
  const std::scoped_lock lock{all.mutex};
  const std::string_view which{name};
  if (which == "this_thread") return static_cast<long long>(sim::this_thread().serial);
  if (which == "sticky_error") {
    all.sticky_error = static_cast<CUresult>(value);
    all.work_added.notify_all();
  } else if (which == "clear_attribute") {
    all.attributes[static_cast<int>(value)] = 0;
  } else if (which == "set_attribute") {
    all.attributes[static_cast<int>(value)] = 1;
  } else if (which == "noise_seed") {
    all.noise.seed(static_cast<std::uint64_t>(value));
  } else if (!all.knobs.contains(which)) {
    return -1;
  } else {
    return write != 0 ? std::exchange(all.knob(which), value) : all.knob(which);
  }
  return 0;
}

SIM_EXPORT void streamcopy_sim_set_timing(int route, double latency_ns, double bytes_per_ns) {
  const std::scoped_lock lock{sim::world().mutex};
  sim::world().timings.at(static_cast<std::size_t>(route)) = {latency_ns, bytes_per_ns};
}

/// Passes each logged call to `take`, and empties the log.
SIM_EXPORT void streamcopy_sim_take_log(void (*take)(const char*)) {
  std::unique_lock lock{sim::world().mutex};
  const auto lines = std::exchange(sim::world().log, {});
  lock.unlock();
  for (const auto& line : lines) take(line.c_str());
}
