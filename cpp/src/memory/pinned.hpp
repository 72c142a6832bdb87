#pragma once

#include <cstddef>
#include <memory>

namespace streamcopy::detail {

/// `allocate_pinned` that waits for nothing. Null if there is no memory to pin.
[[nodiscard]] std::shared_ptr<std::byte> try_allocate_pinned(std::size_t nbytes);

[[nodiscard]] std::size_t pinned_bytes();

}  // namespace streamcopy::detail
