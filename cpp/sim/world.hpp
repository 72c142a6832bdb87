#pragma once

#include "driver/entry_points.hpp"

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

// The simulated machine. Every driver call runs under one lock. One engine thread runs the streams'
// work, outside that lock, and reads sources as late as CUDA allows.
namespace sim {

struct refusal {
  CUresult code;
};

inline void require(bool condition, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw refusal{code};
}

struct context {
  int device{};
  std::set<int> peers;
  bool retained{};
  context* primary{};            ///< Set for a green context.
  std::set<int> pool_readers{};  ///< The other devices that may reach its pool.
  std::size_t pool_used_bytes{};
  std::size_t pool_reserved_bytes{};
};

enum class memory_kind : std::uint8_t { device, pooled, managed, pinned, registered, alias };

/// Device addresses are reserved and inaccessible, so a host access to one crashes as on a GPU.
/// A registered range can have a second, device address (an `alias`), as under WSL2.
struct allocation {
  memory_kind kind{};
  CUdeviceptr address{};
  std::size_t nbytes{};
  char* backing{};
  int device{};
  CUdeviceptr device_address{};
  bool live{true};  ///< False once freed, and before a stream has reached a pooled allocation.
  std::vector<std::shared_ptr<void>> mappings;
  bool mapped{};  ///< By the virtual memory calls. Only `readers` reach it.
  std::set<int> readers{};
  bool read_only{};
};

struct marker {
  bool passed{};
  double time_ns{};
};

struct operation {
  std::function<void()> run{};    ///< Without the lock.
  std::function<bool()> ready{};  ///< With the lock; polled.
  std::vector<std::shared_ptr<allocation>> touches{};
  std::shared_ptr<marker> awaits{};
  std::shared_ptr<marker> signals{};
  std::shared_ptr<void> keeps{};
  double cost_ns{};
  bool takes_slot{};
};

struct graph {
  std::vector<operation> operations;
  std::vector<std::shared_ptr<void>> user_objects;
};

struct stream;

struct capture {
  std::uint64_t id{};
  CUstreamCaptureMode mode{};
  std::uint64_t thread{};
  std::vector<std::shared_ptr<stream>> members;  ///< The origin is first.
  std::unique_ptr<graph> recorded;
  bool invalidated{};
};

struct stream : std::enable_shared_from_this<stream> {
  context* owner{};
  std::uint64_t id{};
  bool legacy{};
  bool blocking{};
  int priority{};
  std::deque<operation> queue;
  std::size_t slots_taken{};
  double clock_ns{};  ///< Virtual: it advances by the timing model alone.
  std::shared_ptr<capture> capturing;
};

struct event {
  context* owner{};
  bool timed{};
  std::shared_ptr<marker> last;
  std::weak_ptr<capture> captured_in;
};

/// Plain data, so that a thread's exit runs nothing of ours.
struct thread_state {
  std::uint64_t serial;
  std::array<context*, 16> stack;
  std::size_t depth;
  CUstreamCaptureMode mode;
  bool is_engine;
};

struct route_timing {
  double latency_ns{2000};
  double bytes_per_ns{50};
};

struct machine {
  std::mutex mutex;
  std::condition_variable_any work_added;
  std::condition_variable_any progressed;

  int version{13000};
  std::deque<context> contexts;
  std::deque<context> green_contexts;
  std::map<int, int> attributes;
  std::map<CUdeviceptr, std::shared_ptr<allocation>> allocations;
  std::map<CUstream, std::shared_ptr<stream>> streams;
  std::map<std::pair<context*, std::uint64_t>, std::shared_ptr<stream>> default_streams;
  std::vector<std::shared_ptr<stream>> busy;
  std::set<std::shared_ptr<capture>> captures;
  std::vector<std::function<void()>> callbacks;
  std::uint64_t next_id{1};

  /// Everything that `streamcopy_sim_control` can read or set, by name.
  std::map<std::string, long long, std::less<>> knobs;
  long long& knob(std::string_view name) { return knobs.find(name)->second; }

  CUresult sticky_error{};
  std::array<route_timing, 3> timings;  ///< Plain, batch with the overlap flag, batch.
  std::mt19937_64 noise;
  std::vector<std::string> log;
};

machine& world();
thread_state& this_thread();
context& current_context();

/// Something that a real GPU would answer with corruption or a crash.
void violation(const char* what);

void log_call(const char* name, std::size_t nbytes, unsigned flags = 0);

/// Refuses, and invalidates the captures concerned, unless the thread is in relaxed mode.
void unsafe_during_capture();

stream& find_stream(CUstream handle);
void refuse_if_capturing(stream& target);
void enqueue(stream& target, operation work);
void drain(stream& target);
void drain_all();
void start_engine();

/// Null for pageable memory.
std::shared_ptr<allocation> find_allocation(CUdeviceptr address);

/// Whether a device has been given access to the memory.
bool reaches(const context& user, const allocation& range);

/// Reserves addresses that the allocation keeps.
char* map_pages(allocation& owner, int protection);

/// Counts memory against the limit of its kind, or refuses.
void charge(memory_kind kind, long long nbytes);

struct symbol {
  const char* name;
  int version;
  void* address;
};
using symbols = std::vector<symbol>;

/// Traces the call at that address, and applies injected faults and the sticky error.
void begin_call(const void* address, bool needs_healthy_context);

template <auto Function, bool NeedsHealthyContext>
struct entry;

template <class... Arguments, CUresult (*Function)(Arguments...), bool NeedsHealthyContext>
struct entry<Function, NeedsHealthyContext> {
  static CUresult call(Arguments... arguments) noexcept {
    const std::scoped_lock lock{world().mutex};
    try {
      begin_call(reinterpret_cast<const void*>(call), NeedsHealthyContext);
      return Function(arguments...);
    } catch (const refusal& refused) {
      return refused.code;
    } catch (...) {
      return CUDA_ERROR_UNKNOWN;
    }
  }
};

// The cast checks each function against the signature in NVIDIA's header.
#define SIM_SYMBOL_IF(healthy, name, version)                                   \
  symbol {                                                                      \
    "cu" #name, version,                                                        \
        reinterpret_cast<void*>(                                                \
            static_cast<PFN_cu##name##_v##version>(entry<name, healthy>::call)) \
  }
#define SIM_SYMBOL(name, version) SIM_SYMBOL_IF(true, name, version)
#define SIM_HOST_SYMBOL(name, version) SIM_SYMBOL_IF(false, name, version)

symbols device_symbols();
symbols memory_symbols();
symbols mapping_symbols();
symbols registration_symbols();
symbols stream_symbols();
symbols copy_symbols();
symbols graph_symbols();
symbols kernel_symbols();
symbols mem_op_symbols();

}  // namespace sim
