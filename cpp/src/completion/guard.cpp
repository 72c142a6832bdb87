#include "completion/guard.hpp"

#include "completion/takers.hpp"
#include "driver/graphs.hpp"

#include <thread>

namespace streamcopy::detail {
namespace {

// Runs on a driver thread, which may not call CUDA.
void release_graph_holding(void* boxed) noexcept {
  const std::unique_ptr<owner> held{static_cast<owner*>(boxed)};
  release_later(std::move(*held), 0);
}

/// With no event to go by, waits until the stream no longer needs anything.
bool outlast(stream_handle stream) {
  for (int failures = 0; failures < 100;
       std::this_thread::sleep_for(std::chrono::microseconds{50})) {
    const driver_result result = query_stream(stream);
    if (result.ok() || ends_context(result.code)) return true;
    if (result.code != driver_result::not_ready) ++failures;
  }
  return false;
}

}  // namespace

void give_to_graph(const stream_scope& stream, owner held) {
  if (!held) return;
  start_background();
  retain_in_graph(stream, new owner{std::move(held)}, release_graph_holding);
}

void leak(owner held) {
  auto& leaked = immortal<std::pair<std::mutex, std::vector<owner>>>();
  const std::scoped_lock lock{leaked.first};
  leaked.second.push_back(std::move(held));
}

guard::guard(const stream_scope& stream, owner held, std::span<const dependency> after)
    : follower{stream} {
  for (const auto& earlier : after) follow(earlier);
  // First of the pair, so that whoever sees the memory unused also sees `held` let go.
  if (!stream.uses().empty()) {
    held = both(std::make_shared<std::vector<owner>>(stream.uses()), std::move(held));
  }
  if (!own_lane()) {
    give_to_graph(stream, std::move(held));
  } else if (own_lane()->standing.owes) {
    what_.held = both(std::move(held), collect_debts(*own_lane()));
  } else {
    what_.held = std::move(held);
  }
}

guard::~guard() {
  if (committed_) return;
  try {
    commit();
  } catch (...) {  // The first error is the one to report, and `record` has kept the operands safe.
    return;
  }
}

void guard::attach(std::shared_ptr<const void> scratch) {
  if (own_lane()) {
    what_.scratch = both(std::move(what_.scratch), std::move(scratch));
  } else {
    give_to_graph(stream(), std::move(scratch));
  }
}

lane::ticket guard::record(holdings& what, bool counted) {
  for (int tries_left = 2;; --tries_left) {
    try {
      return own_lane()->record(stream().handle(), what, counted);
    } catch (const std::exception&) {
      if (tries_left > 0) continue;
      lost_track_ = !outlast(stream().handle());
      if (lost_track_) leak(both(std::move(what.held), std::move(what.scratch)));
      throw;
    }
  }
}

transfer guard::to_transfer(holdings& what) {
  if (!own_lane()) return transfer_access::captured();
  return transfer_access::at({own_lane(), record(what, false)});
}

transfer guard::midpoint() {
  holdings nothing;
  return to_transfer(nothing);
}

transfer guard::end_step() {
  holdings so_far{{}, std::move(what_.scratch)};
  return to_transfer(so_far);
}

transfer guard::commit(bool counted) {
  committed_ = true;
  if (!own_lane()) return transfer_access::captured();
  const lane::ticket last = record(what_, counted);
  own_lane()->keep_up(last);
  return transfer_access::at({own_lane(), last});
}

transfer guard::finish() {
  committed_ = true;
  what_.scratch.reset();
  if (what_.held) {
    count_pending();
    release_later(std::move(what_.held), 1);
  }
  return {};
}

void guard::collect() {
  if (own_lane()) own_lane()->collect();
}

}  // namespace streamcopy::detail
