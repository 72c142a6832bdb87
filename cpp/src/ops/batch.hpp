#pragma once

#include "ops/engine.hpp"

namespace streamcopy::detail {

[[nodiscard]] inline request::terms terms_of(const batch_options& options) noexcept {
  return {options.read, options.kernel, options.padded_destinations};
}

/// Runs a request, or only explains it if the options say so.
transfer run_batch(const request& asked, const call_facts& facts, const stream_scope& stream,
                   batch_options& options, std::vector<buffer_use> uses, const char* trace_name,
                   buffer_state* fills = nullptr);

}  // namespace streamcopy::detail
