#include "plan/request.hpp"

namespace streamcopy::detail {

void request::sort_in(located_piece next, operand_name dst, operand_name src) {
  const read_mode read = read_mode_for(*next.src, asked.read);
  const path chosen = choose_path(next.dst->kind, next.src->kind, read, capturing_);
  if (capturing_) refuse_partly_pinned(chosen, true, *next.dst, *next.src, dst, src);
  if (asked.wish == kernel_use::always) {
    const bool writes = chosen == path::download || next.dst->reachable_from(device_);
    if (!writes || !(chosen == path::upload || next.src->reachable_from(device_))) {
      refuse("the kernel was insisted on, but it cannot reach ", writes ? src : dst,
             ", which is pageable or on another device; pin it, or leave the choice open");
    }
  }
  // Most calls take one path, so the first gets room for all.
  const std::size_t expected = std::exchange(expected_pieces_, 0);
  const auto append = [expected](auto& list, const auto& item) {
    if (expected > 0) reserve_table(list, expected);
    list.push_back(item);
  };
  switch (chosen) {
    case path::direct:
      if (needs_peer_call(*next.dst, *next.src, capturing_)) {
        append(to_peers, next);
      } else {
        direct.reserve(expected);
        direct.add(next);
      }
      break;
    case path::upload:
      uploads_in_stream_order = uploads_in_stream_order || read == read_mode::stream;
      append(uploads, next);
      break;
    case path::download: append(downloads, next); break;
    case path::host: append(on_host, next.what); break;
  }
}

}  // namespace streamcopy::detail
