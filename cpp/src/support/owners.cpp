#include "support/owners.hpp"

namespace streamcopy {
namespace {

struct quick_release {
  void (*release)(void*) noexcept;

  void operator()(void* object) const noexcept {
    if (release != nullptr) release(object);
  }
};

/// Puts a `shared_ptr`'s counts in the caller's storage. Giving that back is the last thing that a
/// `shared_ptr` does, so the object is released then.
template <class T>
struct into_storage {
  using value_type = T;

  owner_storage* storage;
  void* object;
  void (*release)(void*) noexcept;

  template <class Other>
  operator into_storage<Other>() const noexcept {
    return {storage, object, release};
  }

  T* allocate(std::size_t) noexcept {
    static_assert(sizeof(T) <= sizeof(owner_storage));
    return reinterpret_cast<T*>(storage);
  }
  void deallocate(T*, std::size_t) noexcept { release(object); }
  bool operator==(const into_storage&) const = default;
};

}  // namespace

owner quick_owner(void* object, void (*release)(void*) noexcept) {
  return {object, quick_release{release}};
}

owner quick_owner(void* object, void (*release)(void*) noexcept, owner_storage& storage) noexcept {
  return {object, quick_release{}, into_storage<void*>{&storage, object, release}};
}

bool detail::is_quick(const owner& held) noexcept {
  return std::get_deleter<quick_release>(held) != nullptr;
}

}  // namespace streamcopy
