#include "plan/request.hpp"

namespace streamcopy::detail {

void request::sort_in(located_piece next, operand_names names) {
  const bool capturing = facts_.stream.capturing;
  const read_mode read = read_mode_for(*next.src, facts_.read);
  const staging chosen = choose_staging(next.dst->kind, next.src->kind, read, capturing);
  if (capturing) refuse_partly_pinned(chosen, *next.dst, *next.src, names);
  if (facts_.kernel == kernel_use::always) {
    const bool writes = chosen == staging::out || next.dst->reachable_from(facts_.device);
    if (!writes || !(chosen == staging::in || next.src->reachable_from(facts_.device))) {
      refuse("the kernel was insisted on, but it cannot reach ", writes ? names.src : names.dst,
             ", which is pageable or on another device; pin it, or leave the choice open");
    }
  }
  // In most calls all pieces go the same way, so the first gets room for all.
  const std::size_t expected = std::exchange(expected_pieces_, 0);
  const auto append = [expected](auto& list, const auto& item) {
    if (expected > 0) reserve_table(list, expected);
    list.push_back(item);
  };
  switch (chosen) {
    case staging::none:
      if (needs_peer_call(*next.dst, *next.src, capturing)) {
        const auto [dst, src, nbytes] = next.what;
        const layout range{static_cast<std::byte*>(dst), static_cast<const std::byte*>(src),
                           nbytes};
        queued_views_.emplace_back(located_view{range, *next.dst, *next.src}, names);
      } else {
        direct_.reserve(expected);
        direct_.add(next);
      }
      break;
    case staging::in:
      uploads_in_stream_order_ = uploads_in_stream_order_ || read == read_mode::stream;
      append(uploads_, next);
      break;
    case staging::out: append(downloads_, next); break;
    case staging::host_only:
      append(on_host_, next.what);
      on_host_bytes_ += next.what.nbytes;
      break;
  }
}

void request::add(located_view next, const operand_names& names) {
  total_bytes_ += next.what.nbytes();
  const bool drains = next.dst.kind == memory_kind::pageable && !facts_.stream.capturing;
  (drains ? draining_views_ : queued_views_).emplace_back(std::move(next), names);
}

void request::move_into(plan& out) && {
  out.nbytes += total_bytes_;
  std::move(direct_).move_into(out, facts_);
  for (auto& [each, names] : queued_views_) plan_view(out, each, facts_, SIZE_MAX, names);
  if (uploads_in_stream_order_) out.steps.push_back(wait_step{});
  plan_packed(out, uploads_, side::src, padded_, facts_);
  // What ends with the stream drained goes last, so that the call can end there too.
  plan_packed(out, downloads_, side::dst, padded_, facts_);
  for (auto& [each, names] : draining_views_) plan_view(out, each, facts_, SIZE_MAX, names);
  if (!on_host_.empty()) out.copy_on_host(std::move(on_host_), on_host_bytes_);
}

}  // namespace streamcopy::detail
