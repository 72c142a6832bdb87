#include "api/stash_chunks.hpp"

namespace streamcopy::detail {
namespace {

void upload_chunk(const codec_chunk& chunk, const stash_memory& memory, view room,
                  stream_ref stream, const copy_options& options) {
  for (std::size_t done = 0; done < chunk.nbytes(); done += room.run_bytes) {
    const auto part = memory.from(chunk.offset + done);
    room.run_bytes = std::min(part.size(), chunk.nbytes() - done);
    copy(room, {part.data(), room.run_bytes}, stream, options);
    room.data = static_cast<std::byte*>(room.data) + room.run_bytes;
  }
}

/// A capture orders all that it records on one stream, so that can share its memory.
std::shared_ptr<allocation> room_in_capture(stream_call& call, std::size_t nbytes) {
  using place = std::pair<std::uint64_t, stream_handle>;
  auto& [mutex, all] =
      immortal<std::pair<std::mutex, std::map<place, std::weak_ptr<allocation>>>>();
  const place here{capture_id_of(call.handle()), call.handle()};
  std::unique_lock lock{mutex};
  std::erase_if(all, [](const auto& each) { return each.second.expired(); });
  auto room = all[here].lock();
  lock.unlock();
  if (room && room->memory.size() >= nbytes) return room;
  room = allocate_on(call, round_up(nbytes, 2 * mib));
  lock.lock();
  all[here] = room;
  lock.unlock();
  return room;
}

}  // namespace

std::unique_ptr<chunk_ring, chunk_ring::give_back> chunk_ring::take(const stream_call& call) {
  auto& [mutex, all] = immortal<std::pair<std::mutex, std::vector<std::weak_ptr<chunk_ring>>>>();
  std::unique_lock lock{mutex};
  std::erase_if(all, [](const auto& each) { return each.expired(); });
  const auto known = all;
  lock.unlock();
  for (const auto& each : known) {
    const auto ring = each.lock();
    if (ring && ring->served_ == call.timeline() && !ring->in_use_.exchange(true)) {
      return {ring.get(), {ring}};
    }
  }
  const auto made = std::make_shared<chunk_ring>(call);
  lock.lock();
  all.push_back(made);
  return {made.get(), {made}};
}

void chunk_ring::upload_and_decode(const codec_chunk& chunk,
                                   const std::shared_ptr<stash_memory>& memory,
                                   const transfer& taken, codec_launcher& codec) {
  auto& [room, decoded] = buffers_[uploaded_++ % buffers_.size()];
  if (room.size() < chunk.nbytes()) room = buffer{round_up(chunk.nbytes(), 2 * mib), link_};
  // The buffer's history would leave out a decode that a memory wait holds up.
  const std::array<dependency, 2> earlier{{{taken}, {decoded}}};
  view dst{room.data(), room.size()};
  dst.within = room.id();
  upload_chunk(chunk, *memory, dst, link_, {.held = memory, .after = earlier});
  codec.add_decode(chunk, room.data());
  decoded = codec.queue_decodes(room.id());
}

void capture_upload_and_decode(const codec_chunk& chunk, const stash_memory& memory,
                               stream_call& call, codec_launcher& codec) {
  const auto room = room_in_capture(call, chunk.nbytes());
  call.hold(room);
  upload_chunk(chunk, memory, {room->memory.data(), room->memory.size()}, call.ref(), {});
  codec.add_decode(chunk, room->memory.data());
  codec.queue_decodes();
}

}  // namespace streamcopy::detail
