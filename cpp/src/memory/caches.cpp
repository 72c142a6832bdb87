#include "memory/caches.hpp"

#include "driver/context.hpp"
#include "driver/wait_gate.hpp"
#include "support/config.hpp"
#include "support/message.hpp"
#include "support/waiting.hpp"
#include "sync/background.hpp"
#include "sync/deferred_free.hpp"

#include <streamcopy/error.hpp>
#include <streamcopy/memory.hpp>

#include <algorithm>
#include <thread>

namespace streamcopy {
namespace detail {
namespace {

using namespace std::chrono_literals;

class janitor {
 public:
  void add(cache* added) {
    const std::scoped_lock lock{mutex_};
    if (caches_.empty()) {
      start_background();
      start_background_thread("sc-tidy", [this] { run(); });
      on_settings_change(tidy_soon);
    }
    caches_.push_back(added);
  }

  std::vector<cache*> all() {
    const std::scoped_lock lock{mutex_};
    return caches_;
  }

  wake_flag asked;

 private:
  [[noreturn]] void run() {
    for (bool more = false;;) {
      if (!more) asked.wait();
      std::this_thread::sleep_for(300ms);
      asked.lower();
      more = false;
      for (cache* each : all()) {
        const bool ran = unless_exiting([&] { more = each->tidy() || more; });
        more = more || (!ran && ++failures_ % 4 != 0);  // A dead context must not keep it awake.
      }
    }
  }

  std::mutex mutex_;
  std::vector<cache*> caches_;
  unsigned failures_{};
};

/// Returns whether `allocate` succeeded before all that was pending had run.
bool wait_for_pending_work(const std::function<bool()>& allocate) {
  record_deferred_events();
  auto pending = newest_fences();
  interrupt_poll interrupt;
  // Some time more, for what is on its way through the background threads.
  for (auto deadline = clock::now() + 100ms; clock::now() < deadline; interrupt()) {
    collect_all();
    empty_caches(freeing::quiet);
    if (allocate()) return true;
    std::erase_if(pending, [](const fence& each) { return !each.pending() || each.held_up(); });
    if (!pending.empty()) deadline = clock::now() + 100ms;
    std::this_thread::sleep_for(2ms);
  }
  return false;
}

}  // namespace

std::size_t recent_peak::turn(std::size_t in_use) noexcept {
  const std::size_t ended = std::max(current_.exchange(in_use), in_use);
  return std::max(ended, std::exchange(previous_, ended));
}

void cache::enlist() { immortal<janitor>().add(this); }

void empty_caches(freeing how) {
  for (cache* each : immortal<janitor>().all()) each->empty(how);
}

void tidy_soon() noexcept {
  if (!forked_after_use()) immortal<janitor>().asked.raise();
}

void allocate_or_reclaim(std::size_t nbytes, const char* kind,
                         const std::function<bool()>& allocate,
                         const std::function<bool()>& could_fit) {
  if (nbytes < std::size_t{1} << 56) {
    if (allocate()) return;
    const relaxed_mode relaxed;
    if (could_fit() && wait_for_pending_work(allocate)) return;
    if (trim() && allocate()) return;
  }
  throw out_of_memory{message("cannot allocate ", nbytes, " bytes of ", kind,
                              " memory; drop arrays that are no longer needed, or ask for less")};
}

}  // namespace detail

bool trim() {
  using namespace detail;
  const relaxed_mode relaxed;
  record_deferred_events();
  collect_all();
  const blocking_permit permit;
  if (!permit) return false;
  drain_consumers();
  collect_all();
  empty_caches(freeing::blocking);
  return true;
}

}  // namespace streamcopy
