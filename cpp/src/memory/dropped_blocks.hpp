#pragma once

#include "completion/lane.hpp"

#include <vector>

namespace streamcopy::detail {

/// Memory that the program has dropped, and the queued work that still uses it.
struct dropped_block {
  std::shared_ptr<std::byte> block{};
  std::size_t nbytes{};
  std::vector<point> ends{};
};

/// Frees it once all its ends have passed, unless `origin` takes it again before that.
void drop_block(const std::shared_ptr<lane>& origin, dropped_block dropped);

/// A block for the stream that dropped it, which must then follow its ends. That is free if they
/// are all its own. It waits for other streams only once it is several blocks ahead of them.
[[nodiscard]] dropped_block reuse_dropped_block(const lane* origin, std::size_t nbytes);

}  // namespace streamcopy::detail
