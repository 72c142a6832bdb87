#pragma once

#include "driver/context.hpp"

struct CUevent_st;

// Streams and events. Each call needs the right context to be current.
namespace streamcopy::detail {

using event_handle = CUevent_st*;

[[nodiscard]] stream_handle create_stream(int priority);
[[nodiscard]] int priority_of(stream_handle stream);
void destroy_stream(stream_handle stream);

/// Queries are made in relaxed capture mode, since they would end another thread's capture.
driver_result query_stream(stream_handle stream) noexcept;
[[nodiscard]] bool is_idle(stream_handle stream);

enum class event_kind : std::uint8_t { untimed, timed };

driver_result create_event(event_handle& made, event_kind kind);
driver_result record_event(event_handle event, stream_handle stream);
driver_result query_event(event_handle event);
driver_result wait_for_event(stream_handle waiter, event_handle event);

/// An event outside the pools.
class event : immovable {
 public:
  explicit event(event_kind kind = event_kind::untimed) { require(create_event(handle_, kind)); }
  ~event();

  [[nodiscard]] event_handle get() const noexcept { return handle_; }

  /// Both must be timed, and have passed.
  [[nodiscard]] double ns_since(const event& start) const;

 private:
  event_handle handle_{};
};

/// Gives `object` to the graph that the stream captures into. A driver thread, which may not call
/// CUDA, runs `release` once no graph or launch needs it. That also happens if this throws.
void retain_in_graph(stream_handle stream, void* object, void (*release)(void*) noexcept);

}  // namespace streamcopy::detail
