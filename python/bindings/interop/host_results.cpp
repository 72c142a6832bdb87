#include "interop/makers.hpp"

#include <cstdlib>
#include <cstring>

// Through NumPy's allocator interface (NEP 49), so that the array owns its data like any other.
namespace bindings {
namespace {

struct alignas(64) block_header {
  std::shared_ptr<std::byte> block;  // Null if it is from `malloc`.
  std::size_t nbytes;
};

void* start_block(void* memory, std::shared_ptr<std::byte> block, std::size_t nbytes) noexcept {
  return memory != nullptr ? new (memory) block_header{std::move(block), nbytes} + 1 : nullptr;
}

void* take_block(void*, std::size_t nbytes) noexcept {
  try {
    auto block = sc::allocate_pageable(nbytes + sizeof(block_header));
    std::byte* memory = block.get();
    return start_block(memory, std::move(block), nbytes);
  } catch (const std::exception&) {
    return nullptr;
  }
}

void give_block(void*, void* data, std::size_t) noexcept {
  if (data == nullptr) return;
  auto* header = static_cast<block_header*>(data) - 1;
  if (const auto block = std::move(header->block); !block) std::free(header);
}

/// Not from the cache, which a forked child cannot use.
void* resize_block(void*, void* data, std::size_t nbytes) noexcept {
  constexpr std::size_t step = sizeof(block_header);
  void* moved = start_block(std::aligned_alloc(step, (nbytes / step + 2) * step), {}, nbytes);
  if (moved != nullptr && data != nullptr) {
    std::memcpy(moved, data, std::min(nbytes, (static_cast<block_header*>(data) - 1)->nbytes));
    give_block(nullptr, data, 0);
  }
  return moved;
}

void* take_zeros(void*, std::size_t count, std::size_t item_bytes) noexcept {
  void* data = resize_block(nullptr, nullptr, count * item_bytes);
  return data != nullptr ? std::memset(data, 0, count * item_bytes) : nullptr;
}

struct numpy_allocator {
  std::array<char, 127> name{"streamcopy"};
  std::uint8_t version{1};
  void* context{};
  decltype(&take_block) allocate{take_block};
  decltype(&take_zeros) allocate_zeros{take_zeros};
  decltype(&resize_block) reallocate{resize_block};
  decltype(&give_block) free{give_block};
};

/// `PyDataMem_SetHandler`, which returns the one before.
py::object use_allocator(py::handle capsule) {
  constexpr std::size_t position = 304;
  static PyObject* (*set)(PyObject*) = nullptr;
  if (set == nullptr) {
    const py::capsule table = imported("numpy._core._multiarray_umath", "_ARRAY_API");
    set = reinterpret_cast<decltype(set)>(table.get_pointer<void*>()[position]);
  }
  return checked(set(capsule.ptr()));
}

}  // namespace

py::array new_host_array(const array_type& type) {
  constexpr std::size_t least_cached_bytes = std::size_t{4} << 20;
  if (type.nbytes() < least_cached_bytes) return {type.dtype, type.shape};
  static const py::handle ours = py::capsule{new numpy_allocator, "mem_handler"}.release();
  const py::object before = use_allocator(ours);
  try {
    py::array made{type.dtype, type.shape};
    use_allocator(before);
    return made;
  } catch (const py::error_already_set&) {
    use_allocator(before);
    throw;
  }
}

}  // namespace bindings
