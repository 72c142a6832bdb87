#pragma once

#include <Python.h>

#include <cstdint>

// The parts of the DLPack 1.x ABI that are in use.
namespace bindings::dlpack {

enum device_type : std::int32_t {  // NOLINT(performance-enum-size)
  cpu = 1,
  cuda = 2,
  cuda_host = 3,
  cuda_managed = 13,
};

struct version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct data_type {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
};

struct tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device;
  std::int32_t ndim;
  data_type dtype;
  std::int64_t* shape;
  std::int64_t* strides;  // In elements. Null means row-major.
  std::uint64_t byte_offset;
};

struct legacy_tensor {
  static constexpr const char* capsule_name = "dltensor";

  tensor described;
  void* context;
  void (*deleter)(legacy_tensor*);
};

struct versioned_tensor {
  static constexpr const char* capsule_name = "dltensor_versioned";
  static constexpr std::uint64_t read_only = 1;
  static constexpr std::uint64_t is_copy = 2;

  version abi;
  void* context;
  void (*deleter)(versioned_tensor*);
  std::uint64_t flags;
  tensor described;
};

/// What `__dlpack_c_exchange_api__` points to. Its functions return zero for success.
struct exchange_api {
  static constexpr const char* capsule_name = "dlpack_exchange_api";

  version abi;
  const exchange_api* older;
  void* allocate;
  int (*export_tensor)(void* object, versioned_tensor** out);
  void* import_tensor;
  int (*describe_tensor)(void* object, tensor* out);  // May be null. It holds nothing.
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** out);
};

/// A capsule that runs the tensor's deleter, unless a consumer has renamed it to take over.
template <class Managed>
PyObject* to_capsule(Managed* managed) {
  PyObject* capsule = PyCapsule_New(managed, Managed::capsule_name, [](PyObject* unused) {
    if (PyCapsule_IsValid(unused, Managed::capsule_name) == 0) return;
    auto* inside = static_cast<Managed*>(PyCapsule_GetPointer(unused, Managed::capsule_name));
    if (inside->deleter != nullptr) inside->deleter(inside);
  });
  if (capsule == nullptr && managed->deleter != nullptr) managed->deleter(managed);
  return capsule;
}

}  // namespace bindings::dlpack
