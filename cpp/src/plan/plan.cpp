#include "plan/plan.hpp"

namespace streamcopy::detail {

std::vector<staged_chunk>& plan::stage(side staged, std::size_t count) {
  auto& chunks = keep(std::vector<staged_chunk>{});
  steps.push_back(stage_step{staged, count, &chunks});
  summary.staged = true;
  ends_drained = staged == side::dst;
  return chunks;
}

void plan::copy_on_host(host_work work, std::size_t count) {
  steps.push_back(wait_step{});
  steps.push_back(host_step{&keep(std::move(work)), count});
  describe({.reason = "the host copies it, once the stream has drained"});
  ends_drained = true;
}

void plan::cross_link(side host, slot host_slot, std::vector<piece> ranges) {
  const bool up = host == side::src;
  for (piece& each : ranges) {
    const std::size_t offset = window_offset() + address_of(each.dst);
    scratch_bytes = std::max(scratch_bytes, offset + each.nbytes);
    each = up ? piece{at_offset(offset), each.src, each.nbytes}
              : piece{const_cast<void*>(each.src), at_offset(offset), each.nbytes};
  }
  const slots in = up ? slots{slot::scratch, host_slot} : slots{host_slot, slot::scratch};
  if (ranges.size() == 1) {
    steps.push_back(copy_step{ranges.front(), in});
  } else {
    steps.push_back(batch_step{keep(std::move(ranges)), in});
  }
}

}  // namespace streamcopy::detail
