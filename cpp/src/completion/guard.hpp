#pragma once

#include "completion/background.hpp"
#include "completion/follower.hpp"
#include "completion/transfers.hpp"

namespace streamcopy::detail {

/// Has the graph that the stream captures into hold an object.
void give_to_graph(const stream_scope& stream, owner held);

/// For what the GPU may still be using when there is no way left to find out.
void leak(owner held);

/// Holds a call's operands. Make it before queueing anything: if the call then throws half-way,
/// the destructor still guards what was queued. While the stream captures, the graph does the
/// holding.
class guard : public follower {
 public:
  guard(const stream_scope& stream, owner held, std::span<const dependency> after = {});
  ~guard();

  /// Keeps `scratch` until the stream has passed the next `end_step`, or the end of the call.
  void attach(std::shared_ptr<const void> scratch);

  /// A point in the middle of the call. Not for a capturing stream.
  transfer midpoint();

  /// The same, and what was attached so far goes once the stream has passed it.
  transfer end_step();

  /// Waits, interruptibly, for everything on the stream so far.
  void drain() { midpoint().wait(); }

  /// The end of the call. `counted` is false for a guard that is no transfer of the caller's.
  transfer commit(bool counted = true);

  /// The end of a call that has drained the stream: the result is already complete.
  transfer finish();

  /// Whether `commit` failed, and the stream could not be waited for instead.
  [[nodiscard]] bool lost_track() const noexcept { return lost_track_; }

  /// Retires what this stream has passed.
  void collect();

 private:
  lane::ticket record(holdings& what, bool counted);
  transfer to_transfer(holdings& what);

  holdings what_;
  bool committed_{};
  bool lost_track_{};
};

}  // namespace streamcopy::detail
