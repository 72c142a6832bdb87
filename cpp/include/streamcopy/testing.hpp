#pragma once

#include <streamcopy/export.hpp>
#include <streamcopy/stream.hpp>

#include <chrono>
#include <cstdint>
#include <memory>

struct CUgraph_st;
struct CUgraphExec_st;

namespace streamcopy::testing {

/// Holds a stream until it is released or destroyed, or until a watchdog thread times out.
class STREAMCOPY_API stall {
 public:
  explicit stall(stream_ref stream, std::chrono::nanoseconds timeout = std::chrono::seconds{10});
  ~stall();
  stall(const stall&) = delete;
  stall& operator=(const stall&) = delete;

  /// Lets the stream go. Returns false if the watchdog had already done so.
  bool release() noexcept;

 private:
  struct state;
  std::unique_ptr<state> state_;
};

enum class capture_mode : std::uint8_t { global, thread_only, relaxed };

/// Captures a stream from construction until `finish`. Only the executable is kept.
class STREAMCOPY_API graph {
 public:
  explicit graph(stream_ref stream, capture_mode mode = capture_mode::global);
  ~graph();
  graph(const graph&) = delete;
  graph& operator=(const graph&) = delete;

  void finish();
  void launch(stream_ref stream) const;
  /// Destroys the executable, or abandons an unfinished capture.
  void close() noexcept;

 private:
  stream_ref stream_;
  bool capturing_{};
  CUgraphExec_st* executable_{};
};

}  // namespace streamcopy::testing
