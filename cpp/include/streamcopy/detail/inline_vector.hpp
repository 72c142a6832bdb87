#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <utility>

namespace streamcopy::detail {

/// A vector that allocates only past `Room` elements. It is no part of the public interface.
template <class T, std::size_t Room>
class inline_vector {
 public:
  using value_type = T;

  // NOLINTNEXTLINE(modernize-use-equals-default): that would let `{}` clear the room.
  inline_vector() noexcept {}
  explicit inline_vector(std::size_t count) { resize(count); }
  inline_vector(std::initializer_list<T> items) { append(items.begin(), items.end()); }
  template <std::forward_iterator From>
  inline_vector(From first, From last) {
    append(first, last);
  }
  inline_vector(const inline_vector& other) { append(other.begin(), other.end()); }
  inline_vector(inline_vector&& other) noexcept { take(other); }
  ~inline_vector() { reset(); }

  inline_vector& operator=(const inline_vector& other) {
    if (this != &other) *this = inline_vector{other};
    return *this;
  }
  inline_vector& operator=(inline_vector&& other) noexcept {
    if (this == &other) return *this;
    reset();
    take(other);
    return *this;
  }

  [[nodiscard]] T* data() noexcept { return first_; }
  [[nodiscard]] const T* data() const noexcept { return first_; }
  [[nodiscard]] T* begin() noexcept { return first_; }
  [[nodiscard]] const T* begin() const noexcept { return first_; }
  [[nodiscard]] T* end() noexcept { return first_ + size_; }
  [[nodiscard]] const T* end() const noexcept { return first_ + size_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] T& operator[](std::size_t i) noexcept { return first_[i]; }
  [[nodiscard]] const T& operator[](std::size_t i) const noexcept { return first_[i]; }
  [[nodiscard]] T& back() noexcept { return first_[size_ - 1]; }

  void reserve(std::size_t count) {
    if (count > capacity_) grow(count);
  }

  void resize(std::size_t count) {
    reserve(count);
    if (count > size_) std::uninitialized_value_construct(end(), first_ + count);
    if (count < size_) std::destroy(first_ + count, end());
    size_ = count;
  }

  void clear() noexcept { std::destroy_n(first_, std::exchange(size_, 0)); }

  /// The arguments may not refer to an element.
  template <class... Arguments>
  T& emplace_back(Arguments&&... arguments) {
    reserve(size_ + 1);
    T* added = std::construct_at(end(), std::forward<Arguments>(arguments)...);
    ++size_;
    return *added;
  }
  void push_back(T item) { emplace_back(std::move(item)); }

  template <class From>
  void append(From first, From last) {
    reserve(size_ + static_cast<std::size_t>(std::distance(first, last)));
    size_ = static_cast<std::size_t>(std::uninitialized_copy(first, last, end()) - first_);
  }

  template <class Test>
  void erase_if(Test test) {
    resize(static_cast<std::size_t>(std::remove_if(begin(), end(), test) - first_));
  }

  friend bool operator==(const inline_vector& one, const inline_vector& other) {
    return std::equal(one.begin(), one.end(), other.begin(), other.end());
  }

 private:
  [[gnu::noinline]] void grow(std::size_t count) {
    count = std::max(count, 2 * capacity_);
    T* larger = std::allocator<T>{}.allocate(count);
    const std::size_t kept = size_;
    std::uninitialized_move_n(first_, kept, larger);
    reset();
    first_ = larger;
    size_ = kept;
    capacity_ = count;
  }

  void reset() noexcept {
    clear();
    if (capacity_ == Room) return;
    std::allocator<T>{}.deallocate(std::exchange(first_, room_), std::exchange(capacity_, Room));
  }

  void take(inline_vector& other) noexcept {
    if (other.capacity_ == Room) {
      for (T& each : other) std::construct_at(first_ + size_++, std::move(each));
      other.clear();
    } else {
      first_ = std::exchange(other.first_, other.room_);
      size_ = std::exchange(other.size_, 0);
      capacity_ = std::exchange(other.capacity_, Room);
    }
  }

  T* first_{room_};
  std::size_t size_{};
  std::size_t capacity_{Room};
  union {
    T room_[Room];
  };
};

}  // namespace streamcopy::detail
