#include "plan/pieces.hpp"
#include "support/waiting.hpp"

namespace streamcopy::detail {

void plan_packed(plan& out, std::span<const located_piece> pieces, side staged, bool padded,
                 const call_facts& facts) {
  if (pieces.empty()) return;
  constexpr std::size_t most_pieces_a_chunk = 32768;  // So that no step of a call takes long.
  const bool up = staged == side::src;
  long_loop loop;
  std::size_t total_bytes = 0;
  for (const located_piece& each : pieces) {
    loop.step();
    total_bytes += each.what.nbytes;
  }
  const std::size_t room = facts.chunk_bytes_for(total_bytes, staged);
  const std::size_t usual_count =
      std::min({pieces.size(), most_pieces_a_chunk, (room / (total_bytes / pieces.size())) + 2});
  auto& chunks = out.stage(staged, total_bytes);

  std::vector<piece> host_side;
  direct_batch device_side{facts.device};
  std::size_t filled = 0;
  const auto end_chunk = [&] {
    out.add_chunk(chunks, std::exchange(host_side, {}), std::exchange(filled, 0), [&] {
      std::exchange(device_side, direct_batch{facts.device}).move_into(out, facts);
    });
  };
  std::uintptr_t previous_end = 0;
  for (const auto& [whole, dst, src] : pieces) {
    loop.step();
    for (std::size_t done = 0; done < whole.nbytes;) {
      const std::uintptr_t on_device = address_of(up ? whole.dst : whole.src) + done;
      std::byte* const on_host = at_offset(address_of(up ? whole.src : whole.dst) + done);
      // A short gap travels too, which joins the piece to its neighbour.
      const std::size_t gap = on_device - previous_end;
      const std::size_t padding = up && padded && filled > 0 && gap < 256 ? gap : 0;
      std::size_t offset = filled + padding;
      offset += (on_device - offset) % 16;  // The same alignment on both sides, for the kernel.
      if (offset >= room || host_side.size() == most_pieces_a_chunk) {
        end_chunk();
        continue;
      }
      const std::size_t nbytes = std::min(whole.nbytes - done, room - offset);
      if (host_side.empty()) host_side.reserve(usual_count);
      if (up) {
        host_side.push_back({at_offset(offset), on_host, nbytes});
        device_side.add(
            {{at_offset(on_device - padding), at_offset(offset - padding), nbytes + padding},
             dst,
             &staging_memory});
      } else {
        host_side.push_back({on_host, at_offset(offset), nbytes});
        device_side.add({{at_offset(offset), at_offset(on_device), nbytes}, &staging_memory, src});
      }
      filled = offset + nbytes;
      previous_end = on_device + nbytes;
      done += nbytes;
    }
  }
  end_chunk();
}

}  // namespace streamcopy::detail
