#include "memory/dropped_blocks.hpp"

#include "support/config.hpp"

#include <algorithm>
#include <list>
#include <map>

namespace streamcopy::detail {
namespace {

class listing;

struct backlog {
  std::list<listing*> oldest_first;
  std::size_t nbytes{};
};

struct backlogs {
  std::mutex mutex;
  std::map<const lane*, backlog> by_origin;
};

/// Each of the block's ends holds it.
class listing : immovable {
 public:
  listing(std::shared_ptr<lane> origin, dropped_block dropped)
      : origin_{std::move(origin)}, dropped_{std::move(dropped)} {
    auto& all = immortal<backlogs>();
    const std::scoped_lock lock{all.mutex};
    backlog& ours = all.by_origin[origin_.get()];
    place_ = ours.oldest_first.insert(ours.oldest_first.end(), this);
    ours.nbytes += dropped_.nbytes;
  }

  ~listing() {
    const std::scoped_lock lock{immortal<backlogs>().mutex};
    if (dropped_.block) unlist();
  }

  [[nodiscard]] const dropped_block& dropped() const noexcept { return dropped_; }

  /// Under the lock.
  dropped_block take() {
    unlist();
    return std::move(dropped_);
  }

 private:
  void unlist() noexcept {
    auto& by_origin = immortal<backlogs>().by_origin;
    const auto ours = by_origin.find(origin_.get());
    ours->second.oldest_first.erase(place_);
    ours->second.nbytes -= dropped_.nbytes;
    if (ours->second.oldest_first.empty()) by_origin.erase(ours);
  }

  std::shared_ptr<lane> origin_;
  dropped_block dropped_;
  std::list<listing*>::iterator place_;
};

}  // namespace

void drop_block(const std::shared_ptr<lane>& origin, dropped_block dropped) {
  std::erase_if(dropped.ends, std::not_fn(&point::pending));
  if (dropped.ends.empty()) return;
  const std::vector<point> ends = dropped.ends;
  const auto listed = std::make_shared<listing>(origin, std::move(dropped));
  for (const point& each : ends) each.on->hold_memory(each.at, listed);
}

dropped_block reuse_dropped_block(const lane* origin, std::size_t nbytes) {
  constexpr int most_looked_at = 64;
  constexpr std::size_t blocks_ahead = 3;
  const std::size_t cache_bytes = configured(setting::device_cache);
  auto& all = immortal<backlogs>();
  const std::scoped_lock lock{all.mutex};
  const auto ours = all.by_origin.find(origin);
  if (ours == all.by_origin.end()) return {};
  const bool far_ahead =
      ours->second.nbytes > cache_bytes && ours->second.nbytes / blocks_ahead >= nbytes;
  const auto can_follow = [&](const point& end) {
    return end.on.get() == origin || !end.pending() || (far_ahead && !end.on->behind_wait(end.at));
  };
  const std::size_t most_spare_bytes = far_ahead ? nbytes : nbytes / 8;
  int looked_at = 0;
  for (listing* each : ours->second.oldest_first) {
    if (++looked_at > most_looked_at) break;
    const dropped_block& candidate = each->dropped();
    if (candidate.nbytes >= nbytes && candidate.nbytes - nbytes <= most_spare_bytes &&
        std::ranges::all_of(candidate.ends, can_follow)) {
      return each->take();
    }
  }
  return {};
}

}  // namespace streamcopy::detail
