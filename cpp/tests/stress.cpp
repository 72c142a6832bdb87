// Many threads at once, for the sanitizers.
#include "support.hpp"

#include <random>

namespace {

using stress = on_a_stream;
using bytes = std::vector<std::uint8_t>;

void round_trip(std::mt19937& random, sc::stream_ref stream) {
  const std::size_t nbytes = 8 * (1 + (random() % (random() % 8 == 0 ? 100'000 : 500)));
  const auto value = static_cast<std::uint8_t>(random());
  const auto device = device_array(nbytes, stream);
  const auto pinned = pinned_filled(nbytes, value);
  const sc::owner held = all_of(device, pinned);
  switch (random() % 5) {
    case 0:
      sc::copy(device.get(), bytes(nbytes, value).data(), nbytes, stream, {.held = held});
      break;
    case 1:
      sc::copy(device.get(), pinned.get(), nbytes, stream, {sc::read_mode::now, held});
      std::fill_n(pinned.get(), nbytes, ~value);
      break;
    case 2: {
      std::vector<sc::piece> pieces;
      for (std::size_t at = 0; at < nbytes; at += nbytes / 8) {
        pieces.push_back({device.get() + at, pinned.get(), nbytes / 8});
      }
      sc::copy_pointers(pieces, stream, {.held = held});
      break;
    }
    case 3: {
      const sc::stream brief;
      sc::testing::graph recorded{brief, sc::testing::capture_mode::global};
      sc::copy(device.get(), pinned.get(), nbytes, brief, {sc::read_mode::now, held});
      recorded.finish();
      // Not on `stream`: a launch can fail while another thread makes a batch call on it.
      const std::array allocated{sc::dependency{.stream = stream}};
      const std::array launched{sc::dependency{.stream = brief}};
      sc::order_after(brief, allocated);
      recorded.launch(brief);
      sc::order_after(stream, launched);
      break;
    }
    default: sc::copy(device.get(), pinned.get(), nbytes, stream, {.held = held});
  }
  if (random() % 2 == 0) {  // Or else everything is dropped with the copy pending.
    ASSERT_EQ(download(device, nbytes, stream), bytes(nbytes, value));
  }
}

void work(unsigned rank, sc::stream_ref shared) {
  const sc::stream own;
  const std::array streams{shared, sc::stream_ref{own}, sc::stream_ref::from_integer(1),
                           sc::stream_ref::from_integer(2)};
  std::mt19937 random{rank};
  for (int turn = 0; turn < 150; ++turn) {
    round_trip(random, streams.at(rank % streams.size()));
    if (rank == 0 && turn % 50 == 0) sc::trim();
  }
}

TEST_F(stress, sixteen_threads_share_a_small_budget) {
  sc::configure(sc::setting::staging_budget, 4 << 20);
  sc::configure(sc::setting::staging_threads, 3);
  EXPECT_EQ(sc::warm_up(), "");
  {
    std::array<std::jthread, 16> threads;
    for (unsigned rank = 0; rank < threads.size(); ++rank) {
      threads.at(rank) = std::jthread{work, rank, sc::stream_ref{stream}};
    }
  }
  sc::configure(sc::setting::staging_budget, std::nullopt);
  sc::configure(sc::setting::staging_threads, std::nullopt);
  EXPECT_TRUE(eventually([] { return sc::stats().device_in_use == 0; }));
}

}  // namespace
