#pragma once

#include "lifetime/background.hpp"
#include "lifetime/lane.hpp"

#include <streamcopy/copy.hpp>

namespace streamcopy::detail {

/// Holds a call's operands. Make it before queueing anything: if the call then throws half-way,
/// the destructor still guards what was queued. While the stream captures, the graph does the
/// holding.
class guard : immovable {
 public:
  guard(const stream_scope& stream, owner held, std::span<const dependency> after = {});
  ~guard();

  [[nodiscard]] const stream_scope& stream() const noexcept { return stream_; }

  /// Keeps `scratch` until the stream has passed the next `end_step`, or the end of the call.
  void attach(std::shared_ptr<const void> scratch);

  /// A point in the middle of the call. Not for a capturing stream.
  transfer point();

  /// The same, and what was attached so far goes once the stream has passed it.
  transfer end_step();

  /// Waits, interruptibly, for everything on the stream so far.
  void drain() { point().wait(); }

  /// The end of the call. `counted` is false for a guard that is no transfer of the caller's.
  transfer commit(bool counted = true);

  /// The end of a call that has drained the stream: the result is already complete.
  transfer finish();

  /// Adds to the caller's owner.
  void also_hold(owner extra) { what_.held = both(what_.held, std::move(extra)); }

  /// Retires what this stream has passed.
  void collect();

 private:
  transfer record(holdings& what, bool counted);
  void give_to_graph(owner held);

  const stream_scope& stream_;
  std::shared_ptr<lane> lane_;  // Null while capturing.
  holdings what_;
  bool committed_{};
};

struct transfer_access {
  static void report_bad_index(transfer& done, std::shared_ptr<const std::uint64_t> flag) {
    done.bad_index_ = std::move(flag);
  }
  static void order(const stream_scope& waiter, const lane* waiters_lane, const transfer& earlier);
};

/// Makes `waiter` follow `earlier`. `waiters_lane`, if known, saves a wait on its own stream.
void order(const stream_scope& waiter, const lane* waiters_lane, const dependency& earlier);

}  // namespace streamcopy::detail
