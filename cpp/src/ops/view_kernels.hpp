#pragma once

#include "driver/context.hpp"
#include "layout/layout.hpp"
#include "support/memory_facts.hpp"

namespace streamcopy::detail {

/// Copies a view in one launch: by tiles if it is a transposition, or else unit by unit.
void launch_view(layout what, const memory_facts& dst, const memory_facts& src,
                 const stream_scope& stream);

}  // namespace streamcopy::detail
