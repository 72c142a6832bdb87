#pragma once

#include "memory/device_memory.hpp"
#include "memory/history.hpp"

#include <streamcopy/buffer.hpp>

namespace streamcopy::detail {

/// What the copies of a `buffer` share.
class buffer_state : immovable {
 public:
  /// The memory, which the parts of one allocation share.
  struct storage {
    std::shared_ptr<std::byte> block{};
    std::shared_ptr<lease> leased{};
    int device{};
    bool from_resource{};  ///< It may then be memory of any kind.
  };

  buffer_state(storage memory, std::size_t nbytes, history::origin start) noexcept
      : past{std::move(start)}, own_memory_{std::move(memory)}, nbytes_{nbytes} {}
  buffer_state(std::shared_ptr<buffer_state> whole, std::size_t nbytes)
      : past{&whole->past}, whole_{std::move(whole)}, memory_{whole_->memory_}, nbytes_{nbytes} {}
  ~buffer_state();

  [[nodiscard]] static buffer allocate(const stream_scope& stream, std::size_t nbytes,
                                       const std::shared_ptr<memory_resource>& resource,
                                       patience wait = patience::insist);

  /// For memory that a call can do without. Empty if there is none to be had at once.
  [[nodiscard]] static buffer try_allocate(const stream_scope& stream, std::size_t nbytes);

  /// Some bytes of a buffer that has only been filled, with a history of their own.
  [[nodiscard]] static buffer part_of(buffer& whole, std::size_t offset, std::size_t nbytes);

  [[nodiscard]] const storage& memory() const noexcept { return memory_; }

  /// Keeps the memory from any reuse, for work whose end has no point.
  [[nodiscard]] owner hold() const noexcept {
    return memory_.leased ? owner{memory_.leased} : owner{memory_.block};
  }

  /// Whether its end would also end a lease.
  [[nodiscard]] bool ends_lease() const noexcept {
    return memory_.leased && whole_.use_count() <= 1;
  }

  history past;

 private:
  std::shared_ptr<buffer_state> whole_;  // Set for a part.
  storage own_memory_;
  const storage& memory_{own_memory_};
  std::size_t nbytes_;
};

}  // namespace streamcopy::detail
