#include "world.hpp"

#include "support/waiting.hpp"

#include <algorithm>
#include <chrono>

namespace sim {
namespace {

constexpr std::size_t queue_slots = 1021;

void push(stream& lane, operation work) {
  if (lane.queue.empty() && work.signals && !work.awaits) {
    *work.signals = {true, lane.clock_ns};
    return;
  }
  if (std::ranges::find(world().busy, &lane, &std::shared_ptr<stream>::get) == world().busy.end()) {
    world().busy.push_back(lane.shared_from_this());
  }
  lane.slots_taken += work.takes_slot ? 1 : 0;
  lane.queue.push_back(std::move(work));
  world().work_added.notify_one();
}

std::shared_ptr<marker> mark(stream& lane) {
  auto point = std::make_shared<marker>();
  push(lane, {.signals = point});
  return point;
}

void wait_for(const marker& point) {
  world().progressed.wait(world().mutex, [&] { return point.passed; });
  require(world().sticky_error == CUDA_SUCCESS, world().sticky_error);
}

bool synchronise_implicitly(const stream& one, const stream& other) {
  return one.owner == other.owner &&
         ((one.legacy && other.blocking) || (one.blocking && other.legacy));
}

void execute(const operation& work) {
  auto& all = world();
  if (!std::ranges::all_of(work.touches, [](const auto& each) { return !each || each->live; })) {
    violation("queued work touched memory that was freed");
    all.sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
    return;
  }
  if (!work.run) return;
  CUresult outcome = CUDA_SUCCESS;
  all.mutex.unlock();
  try {
    work.run();
  } catch (const refusal& refused) {
    outcome = refused.code;
  }
  all.mutex.lock();
  if (outcome == CUDA_SUCCESS) return;
  if (outcome != CUDA_ERROR_ASSERT) violation("a kernel did what the device cannot do");
  all.sticky_error = outcome;
}

/// Runs the stream's next operation if it can. After a sticky error, work is dropped.
bool step(stream& lane) {
  const operation& work = lane.queue.front();
  if (world().sticky_error == CUDA_SUCCESS) {
    if ((work.awaits && !work.awaits->passed) || (work.ready && !work.ready())) return false;
    execute(work);
  }
  lane.clock_ns += work.cost_ns;
  if (work.signals) *work.signals = {true, lane.clock_ns};
  lane.slots_taken -= work.takes_slot ? 1 : 0;
  lane.queue.pop_front();
  return true;
}

[[noreturn]] void run_engine() {
  auto& all = world();
  all.mutex.lock();
  this_thread().is_engine = true;
  for (;;) {
    bool moved = false;
    for (const auto& lane : std::vector{all.busy}) moved = step(*lane) || moved;
    std::erase_if(all.busy, [](const auto& lane) { return lane->queue.empty(); });
    if (const auto due = std::exchange(all.callbacks, {}); !due.empty()) {
      all.mutex.unlock();
      for (const auto& callback : due) callback();
      all.mutex.lock();
      moved = true;
    }
    if (moved) {
      all.progressed.notify_all();
    } else if (all.busy.empty()) {
      all.work_added.wait(all.mutex);
    } else {
      all.work_added.wait_for(all.mutex, std::chrono::microseconds{100});
    }
  }
}

}  // namespace

void start_engine() {
  static bool started = false;
  if (!std::exchange(started, true))
    streamcopy::detail::start_background_thread("sc-sim", run_engine);
}

void enqueue(stream& lane, operation work) {
  if (lane.capturing) {
    require(!lane.capturing->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    lane.capturing->recorded->operations.push_back(std::move(work));
    return;
  }
  for (const auto& each : world().captures) {
    if (!synchronise_implicitly(lane, *each->members.front()) || !lane.legacy) continue;
    each->invalidated = true;
    require(false, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  const auto keep = lane.shared_from_this();
  if (work.takes_slot)
    world().progressed.wait(world().mutex, [&] { return lane.slots_taken < queue_slots; });
  for (const auto& other : std::vector{world().busy}) {
    if (synchronise_implicitly(lane, *other)) push(lane, {.awaits = mark(*other)});
  }
  push(lane, std::move(work));
}

void drain(stream& lane) {
  const auto point = std::make_shared<marker>();
  enqueue(lane, {.signals = point});
  wait_for(*point);
}

void drain_all() {
  ++world().knob("drains");
  std::vector<std::shared_ptr<marker>> points;
  for (const auto& lane : std::vector{world().busy}) points.push_back(mark(*lane));
  for (const auto& point : points) wait_for(*point);
}

}  // namespace sim
