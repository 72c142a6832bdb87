#pragma once

#include <cstddef>
#include <memory>

namespace streamcopy::detail {

inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;

/// Whole huge pages, where Linux has them, that several threads have touched. A forked child shares
/// them, as it does the driver's pinned memory: private ones would all be copied by each fork. Null
/// if that much memory is not available.
[[nodiscard]] std::shared_ptr<std::byte> map_touched_pages(std::size_t nbytes);

}  // namespace streamcopy::detail
