#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

namespace streamcopy::detail {

/// How large a new slab is made for a large block.
enum class slab_size : std::uint8_t {
  common,  ///< One of a few sizes, so that it gets reused.
  exact,   ///< In whole huge pages.
};

/// What a block is given back to.
class block_source {
 public:
  virtual void take_back(std::span<std::byte> unused) noexcept = 0;

 protected:
  ~block_source() = default;
};

/// Owns some host or device memory.
class block {
 public:
  block() = default;
  block(std::span<std::byte> bytes, block_source& source) noexcept
      : bytes_{bytes}, source_{&source} {}
  block(block&& other) noexcept
      : bytes_{std::exchange(other.bytes_, {})}, source_{std::exchange(other.source_, nullptr)} {}
  block& operator=(block other) noexcept {
    std::swap(bytes_, other.bytes_);
    std::swap(source_, other.source_);
    return *this;
  }
  ~block() {
    if (source_ != nullptr) source_->take_back(bytes_);
  }

  [[nodiscard]] std::byte* data() const noexcept { return bytes_.data(); }
  [[nodiscard]] std::size_t size() const noexcept { return bytes_.size(); }
  explicit operator bool() const noexcept { return source_ != nullptr; }

 private:
  std::span<std::byte> bytes_;
  block_source* source_{};
};

inline std::shared_ptr<std::byte> share(block memory) {
  std::byte* data = memory.data();
  if (data == nullptr) return {};
  return {std::make_shared<block>(std::move(memory)), data};
}

}  // namespace streamcopy::detail
