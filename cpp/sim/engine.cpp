#include "world.hpp"

#include "support/waiting.hpp"

#include <algorithm>
#include <chrono>

namespace sim {
namespace {

constexpr std::size_t queue_slots = 1021;

void push(stream& target, operation work) {
  if (target.queue.empty() && work.signals && !work.awaits) {
    *work.signals = {true, target.clock_ns};
    return;
  }
  if (std::ranges::find(world().busy, &target, &std::shared_ptr<stream>::get) ==
      world().busy.end()) {
    world().busy.push_back(target.shared_from_this());
  }
  target.slots_taken += work.takes_slot ? 1 : 0;
  target.queue.push_back(std::move(work));
  world().work_added.notify_one();
}

std::shared_ptr<marker> mark(stream& target) {
  auto point = std::make_shared<marker>();
  push(target, {.signals = point});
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
bool step(stream& target) {
  const operation& work = target.queue.front();
  if (world().sticky_error == CUDA_SUCCESS) {
    if ((work.awaits && !work.awaits->passed) || (work.ready && !work.ready())) return false;
    execute(work);
  }
  target.clock_ns += work.cost_ns;
  if (work.signals) *work.signals = {true, target.clock_ns};
  target.slots_taken -= work.takes_slot ? 1 : 0;
  target.queue.pop_front();
  return true;
}

[[noreturn]] void run_engine() {
  auto& all = world();
  all.mutex.lock();
  this_thread().is_engine = true;
  for (;;) {
    bool moved = false;
    for (const auto& target : std::vector{all.busy}) moved = step(*target) || moved;
    std::erase_if(all.busy, [](const auto& target) { return target->queue.empty(); });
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

void enqueue(stream& target, operation work) {
  if (target.capturing) {
    require(!target.capturing->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    target.capturing->recorded->operations.push_back(std::move(work));
    return;
  }
  for (const auto& each : world().captures) {
    if (!synchronise_implicitly(target, *each->members.front()) || !target.legacy) continue;
    each->invalidated = true;
    require(false, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  const auto keep = target.shared_from_this();
  if (work.takes_slot)
    world().progressed.wait(world().mutex, [&] { return target.slots_taken < queue_slots; });
  for (const auto& other : std::vector{world().busy}) {
    if (synchronise_implicitly(target, *other)) push(target, {.awaits = mark(*other)});
  }
  push(target, std::move(work));
}

void drain(stream& target) {
  const auto point = std::make_shared<marker>();
  enqueue(target, {.signals = point});
  wait_for(*point);
}

void drain_all() {
  ++world().knob("drains");
  std::vector<std::shared_ptr<marker>> points;
  for (const auto& target : std::vector{world().busy}) points.push_back(mark(*target));
  for (const auto& point : points) wait_for(*point);
}

}  // namespace sim
