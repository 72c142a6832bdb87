#pragma once

#include "completion/lane.hpp"

#include <exception>

namespace streamcopy::detail {

/// An error that only the work itself can find, such as an index that is out of range.
class late_error : immovable {
 public:
  virtual ~late_error() = default;

  /// Null if there was none. Asked once the work has run.
  [[nodiscard]] virtual std::exception_ptr find() const = 0;
};

struct transfer_access {
  [[nodiscard]] static transfer at(point place) noexcept {
    transfer made;
    made.lane_ = std::move(place.on);
    made.ticket_ = place.at;
    return made;
  }

  [[nodiscard]] static transfer captured() noexcept {
    transfer made;
    made.captured_ = true;
    return made;
  }

  [[nodiscard]] static point point_of(const transfer& done) noexcept {
    return {done.lane_, done.ticket_};
  }

  static void watch_for(transfer& done, std::shared_ptr<const late_error> error) noexcept {
    done.late_error_ = std::move(error);
  }
};

}  // namespace streamcopy::detail
