#include "lifetime/guard.hpp"

#include <streamcopy/error.hpp>

#include <thread>

namespace streamcopy::detail {
namespace {

// Runs on a driver thread, which may not call CUDA.
void release_graph_holding(void* boxed) noexcept {
  const std::unique_ptr<owner> held{static_cast<owner*>(boxed)};
  release_later(std::move(*held), 0);
}

/// With no event to go by, waits until the stream no longer needs anything.
bool outlast(CUstream stream) {
  for (int failures = 0; failures < 100;
       std::this_thread::sleep_for(std::chrono::microseconds{50})) {
    const CUresult code = cu().StreamQuery.raw(stream);
    if (code == CUDA_SUCCESS || ends_context(code)) return true;
    if (code != CUDA_ERROR_NOT_READY) ++failures;
  }
  return false;
}

}  // namespace

guard::guard(const stream_scope& stream, owner held, std::span<const dependency> after)
    : stream_{stream}, lane_{stream.capturing() ? nullptr : lane_of(stream)} {
  for (const auto& earlier : after) order(stream, lane_.get(), earlier);
  if (lane_) {
    what_.held = std::move(held);
  } else {
    give_to_graph(std::move(held));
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

void guard::give_to_graph(owner held) {
  if (!held) return;
  start_background();
  CUstreamCaptureStatus state{};
  CUgraph graph = nullptr;
  cu().StreamGetCaptureInfo(stream_.handle(), &state, nullptr, &graph, nullptr, nullptr);
  auto boxed = std::make_unique<owner>(std::move(held));
  CUuserObject object = nullptr;
  cu().UserObjectCreate(&object, boxed.get(), &release_graph_holding, 1U,
                        unsigned{CU_USER_OBJECT_NO_DESTRUCTOR_SYNC});
  [[maybe_unused]] const owner* now_the_drivers = boxed.release();
  const auto& retain = cu().GraphRetainUserObject;
  if (const CUresult code = retain.raw(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)) {
    cu().UserObjectRelease.raw(object, 1);
    fail(code, retain.name);
  }
}

void guard::attach(std::shared_ptr<const void> scratch) {
  if (lane_) {
    what_.scratch = both(what_.scratch, std::move(scratch));
  } else {
    give_to_graph(std::move(scratch));
  }
}

transfer guard::record(holdings& what, bool counted) {
  transfer made;
  made.captured_ = !lane_;
  for (int tries_left = 2; lane_; --tries_left) {
    try {
      made.ticket_ = lane_->record(stream_.handle(), what, counted);
      made.lane_ = lane_;
      break;
    } catch (const std::exception&) {
      if (tries_left > 0) continue;
      if (!outlast(stream_.handle())) {  // Leak instead of guessing.
        static auto& leaked = immortal<std::pair<std::mutex, std::vector<holdings>>>();
        const std::scoped_lock lock{leaked.first};
        leaked.second.push_back(std::move(what));
      }
      throw;
    }
  }
  return made;
}

transfer guard::point() {
  holdings nothing;
  return record(nothing, false);
}

transfer guard::end_step() {
  holdings so_far{{}, std::move(what_.scratch)};
  return record(so_far, false);
}

transfer guard::commit(bool counted) {
  committed_ = true;
  transfer made = record(what_, counted);
  if (lane_) lane_->keep_up(made.ticket_);
  return made;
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
  if (lane_) lane_->collect();
}

}  // namespace streamcopy::detail
