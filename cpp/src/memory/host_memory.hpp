#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace streamcopy::detail {

/// `allocate_pinned` that waits for nothing. Null if there is no memory to pin.
[[nodiscard]] std::shared_ptr<std::byte> try_allocate_pinned(std::size_t nbytes);

/// Whether some bytes are from `allocate_pinned`. It is quicker than asking the driver.
[[nodiscard]] bool is_own_pinned(std::uintptr_t address, std::size_t nbytes);

[[nodiscard]] std::size_t pinned_bytes();

}  // namespace streamcopy::detail
