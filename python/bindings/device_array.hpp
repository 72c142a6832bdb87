#pragma once

#include "dropped_memory.hpp"
#include "dtypes.hpp"
#include "streams.hpp"

#include <atomic>
#include <vector>

namespace bindings {

struct device_memory {
  sc::owner keeper;
  std::byte* address{};
  int device{};
  sc::transfer allocated{};
  bool from_core{};  ///< A resource's memory may be of any kind.

  /// For `view::allocated_on`.
  [[nodiscard]] std::optional<int> known_device() const noexcept {
    return from_core ? std::optional{device} : std::nullopt;
  }
};

/// From our own pool, or from an RMM resource. `device` says whose default stream is meant.
[[nodiscard]] device_memory allocate(std::size_t nbytes, const python_stream& stream,
                                     py::handle resource, std::optional<int> device = {});

/// What a call must follow, without repeats.
class dependencies {
 public:
  void add(const sc::transfer& earlier);
  void add(sc::stream_ref producer, std::optional<int> device);
  [[nodiscard]] std::span<const sc::dependency> all() const noexcept { return list_; }

 private:
  std::vector<sc::dependency> list_;
  std::vector<std::pair<sc::stream_ref, std::optional<int>>> streams_;
};

/// How much of an operand's past a call waits for.
enum class follow : std::uint8_t {
  allocation,
  first_value,  ///< For a flag, whose later uses may be waiting for this very call.
  producer,
};

/// A `DeviceArray`. Its home is the stream that it was made on. While only streamcopy has seen its
/// address, the transfers that used it are its whole past. After that, anything on the home stream
/// may be using it, so later calls and the release of the memory follow that stream.
class device_array {
 public:
  device_array(device_memory memory, array_type type, python_stream home) noexcept;
  ~device_array();

  [[nodiscard]] static py::object make(device_memory memory, array_type type, python_stream home);
  [[nodiscard]] static device_array* from(py::handle object) noexcept;

  /// A `harmless_test`. False for any other type.
  [[nodiscard]] static bool harmless_to_destroy(py::handle object) noexcept;

  [[nodiscard]] std::byte* address() const noexcept { return memory_.address; }
  [[nodiscard]] int device() const noexcept { return memory_.device; }
  [[nodiscard]] const device_memory& memory() const noexcept { return memory_; }
  [[nodiscard]] const array_type& type() const noexcept { return type_; }

  /// Nothing if it was made on a handle that may be gone.
  [[nodiscard]] std::optional<python_stream> home() const;

  void add_dependencies(const python_stream& user, follow what, dependencies& after) const;
  void record_use(const python_stream& user, const sc::transfer& point, bool writes);
  void record_first_value(const sc::transfer& point);

  /// Notes that other code has the address.
  void mark_shared() { sharer_ = this_program_thread(); }

  /// Notes that a consumer lets go of it on this thread, which need not have the GIL.
  void note_letting_go() noexcept { let_go_on_main_ = on_main_thread(); }

  /// Shares it with work on `consumer`, which is made to wait for the array's past.
  void share_with(const python_stream& consumer);

  /// Shares it, and returns a stream that lives as long as the array and follows its past.
  [[nodiscard]] sc::stream_ref share_at_home();

 private:
  [[nodiscard]] bool is_home(const python_stream& stream) const noexcept;

  device_memory memory_;
  array_type type_;
  python_stream home_;
  sc::transfer home_use_;
  sc::transfer foreign_write_;
  sc::transfer first_value_;
  std::shared_ptr<program_thread> sharer_;  // The last one; null while it is not shared.
  std::atomic<bool> let_go_on_main_{false};
  bool shared_on_legacy_{};
};

void bind_device_array(py::module_& module);

}  // namespace bindings
