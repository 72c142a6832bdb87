#pragma once

#include "sync/consumers.hpp"

// The one list of memory that the program has dropped and the GPU may still use.
namespace streamcopy::detail {

struct deferred_free {
  block memory{};
  inline_vector<fence, 2> fences{};
  /// Set for a block of the stream-ordered pool. That stream may take it again before the fences
  /// have passed, so a host that runs ahead of the GPU needs no more memory for that.
  timeline_ptr reusable_on{};

  /// Work up to `end` uses the memory.
  void add(const fence& end);
};

/// Frees the block once all its fences have passed.
void free_after(deferred_free dropped) noexcept;

/// Keeps `memory` until the next event on a consumer's stream has passed, where none could be
/// recorded now. With `retry`, `record_deferred_events` tries again.
void keep_until_next_event(consumer_stream consumer, bool retry, owner memory,
                           std::size_t nbytes) noexcept;

/// Neither queries an event. The second is cheap, and looks at the oldest entries now and then.
void free_what_has_passed();
void free_oldest();

/// A block for the stream that dropped it, which must then wait for its fences. That is free if
/// they are all its own. It waits for other streams only once it is several blocks ahead of them.
[[nodiscard]] deferred_free take_deferred(const timeline_ptr& stream, std::size_t nbytes);

/// Records the events that were left to this thread. Returns whether some still are.
bool record_deferred_events();
[[nodiscard]] bool has_deferred_events() noexcept;

/// Whether much memory waits for streams that may never be seen again.
[[nodiscard]] bool too_much_is_stranded();

/// Frees what waits for consumers' streams, by waiting for their devices. It needs a
/// `blocking_permit`. That would end a capture, so it keeps the memory if it knows of one.
void drain_consumers();

}  // namespace streamcopy::detail
