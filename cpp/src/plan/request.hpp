#pragma once

#include "plan/pieces.hpp"
#include "plan/views.hpp"

namespace streamcopy::detail {

/// Views and pieces to copy in no fixed order, sorted by what the host has to do for them.
class request : immovable {
 public:
  /// `padded` is as for `plan_packed`.
  request(const call_facts& facts, std::size_t expected_pieces, bool padded = false)
      : facts_{facts}, expected_pieces_{expected_pieces}, padded_{padded}, direct_{facts.device} {}

  /// Throws, naming the piece, if it cannot be copied the way that was asked for.
  [[gnu::always_inline]] void add(const located_piece& next, const operand_names& names) {
    total_bytes_ += next.what.nbytes;
    if (direct_.same_memory_as_last(next)) {  // All that `sort_in` decides would be the same.
      direct_.add(next);
    } else {
      sort_in(next, names);
    }
  }

  /// Whether `direct_batch::add_alike` took them.
  bool add_alike(std::span<const piece> stretch) {
    const std::size_t nbytes = direct_.add_alike(stretch);
    total_bytes_ += nbytes;
    return nbytes > 0;
  }

  void add(located_view next, const operand_names& names);

  void move_into(plan& out) &&;

 private:
  using named_views = std::vector<std::pair<located_view, operand_names>>;

  void sort_in(located_piece next, operand_names names);

  const call_facts& facts_;
  std::size_t expected_pieces_;
  bool padded_;
  std::size_t total_bytes_{};
  direct_batch direct_;
  std::vector<located_piece> uploads_;
  bool uploads_in_stream_order_{};
  std::vector<located_piece> downloads_;
  std::vector<piece> on_host_;
  std::size_t on_host_bytes_{};
  named_views queued_views_;
  named_views draining_views_;
};

}  // namespace streamcopy::detail
