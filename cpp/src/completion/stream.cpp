#include "completion/takers.hpp"

namespace streamcopy {

using namespace detail;

stream::stream(std::optional<int> device, int priority)
    : device_{device ? *device : current_device()}, owned_{owned_stream::make(device_, priority)} {
  handle_ = owned_->get();
}

stream::~stream() = default;

int stream::priority() const noexcept { return owned_->priority(); }

bool is_own_stream(stream_ref handle) { return lane_of_own_stream(handle) != nullptr; }

const std::shared_ptr<const stream_keeper>& stream_keeper::lasting() {
  struct always_open final : stream_keeper {
    [[nodiscard]] state ask() const noexcept override { return state::open; }
  };
  static const auto* const instance =
      new std::shared_ptr<const stream_keeper>{std::make_shared<always_open>()};
  return *instance;
}

}  // namespace streamcopy
