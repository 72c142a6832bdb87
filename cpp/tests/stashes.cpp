#include "layout/ranges.hpp"
#include "plan/stash.hpp"
#include "support.hpp"

#include <numeric>

namespace {

using stashes = on_a_stream;

sc::view typed(sc::view bytes, sc::cast_type type) {
  bytes.cast_as = type;
  return bytes;
}

TEST_F(stashes, shrink_floats_and_come_back_on_another_stream) {
  std::vector<float> values(20'000);
  std::iota(values.begin(), values.end(), 1.0F);
  const std::size_t nbytes = values.size() * sizeof(float);
  sc::buffer device = sc::to_device({values.data(), nbytes}, stream).result;
  const std::array srcs{typed(device, sc::cast_type::float32), sc::view{values.data(), 4}};
  const sc::stash kept{srcs, stream, {.compress = true}};
  EXPECT_EQ(kept.nbytes(), nbytes + 4);
  EXPECT_LT(kept.host_nbytes(), nbytes * 7 / 8);

  const sc::stream other;
  sc::buffer restored{nbytes, other};
  kept.restore(std::array<sc::destination, 2>{restored, {}}, other);
  kept.close();
  std::vector<float> found(values.size());
  sc::copy({found.data(), nbytes}, restored, stream);
  EXPECT_EQ(found, values);
  EXPECT_EQ(kept.host_nbytes(), 0U);
  EXPECT_THROW(kept.restore(std::array<sc::destination, 2>{restored, {}}, stream),
               std::invalid_argument);
}

TEST_F(stashes, are_restored_by_a_graph_from_either_place_even_once_closed) {
  std::vector<float> values(20'000);
  std::iota(values.begin(), values.end(), 1.0F);
  const std::size_t nbytes = values.size() * sizeof(float);
  const std::array srcs{typed({values.data(), nbytes}, sc::cast_type::float32)};
  for (const auto place : {sc::stash_place::host, sc::stash_place::device}) {
    const sc::stash kept{srcs, stream, {.compress = true, .on = place}};
    EXPECT_EQ(kept.device_nbytes() > 0, place == sc::stash_place::device);
    EXPECT_LT(kept.host_nbytes() + kept.device_nbytes(), nbytes * 7 / 8);
    std::vector<float> found(values.size());
    sc::buffer restored = sc::to_device({found.data(), nbytes}, stream).result;
    sc::testing::graph recorded{stream};
    EXPECT_TRUE(kept.restore(std::array<sc::destination, 1>{restored}, stream).captured());
    recorded.finish();
    kept.close();
    recorded.launch(stream);
    sc::copy({found.data(), nbytes}, restored, stream);
    EXPECT_EQ(found, values);
  }
}

TEST_F(stashes, hold_their_owner_and_refuse_other_sizes) {
  auto source = device_array(64, stream);
  const std::weak_ptr watch{source};
  const std::array srcs{sc::view{source.get(), 64}};
  sc::testing::stall held{stream};
  const sc::stash kept{srcs, stream, {.held = std::move(source)}};
  EXPECT_FALSE(kept.taken().done() || watch.expired());
  std::array<std::byte, 63> small{};
  EXPECT_THROW(kept.restore({}, stream), std::invalid_argument);
  EXPECT_THROW(kept.restore(std::array{sc::destination{small.data(), 63}}, stream),
               std::invalid_argument);
  held.release();
  EXPECT_TRUE(eventually([&] { return watch.expired(); }));
}

TEST(stash_layouts, cut_chunks_at_whole_blocks) {
  using namespace sc::detail;
  const std::array srcs{typed({at_offset(256), (20 * mib) + 2050}, sc::cast_type::bfloat16),
                        typed({at_offset(256), 50 * mib}, sc::cast_type::float32)};
  std::vector<std::array<std::size_t, 3>> found;
  for (const codec_chunk& chunk : cut_into_chunks(compressible_ranges(srcs))) {
    for (const auto& each : chunk.ranges) found.push_back({each.source, each.begin, each.nbytes});
  }
  constexpr std::size_t first = (12 * mib) - (64 * kib);
  const decltype(found) expected{{0, 0, (20 * mib) + 2048},
                                 {1, 0, first},
                                 {1, first, 32 * mib},
                                 {1, first + (32 * mib), (6 * mib) + (64 * kib)}};
  EXPECT_EQ(found, expected);
}

TEST(stash_layouts, take_any_range_of_a_view_in_order) {
  using namespace sc::detail;
  sc::view whole{at_offset(1000), 2};
  whole.dimensions = {{2, -100}, {3, 4}, {4, 20}};
  const auto addresses_in = [](std::span<const sc::view> views) {
    std::vector<std::uintptr_t> all;
    for (const sc::view& each : views) {
      for (std::size_t i = 0; i < each.nbytes(); ++i) {
        std::uintptr_t& address = all.emplace_back(address_of(each.data) + (i % each.run_bytes));
        for (std::size_t left = i / each.run_bytes, d = each.dimensions.size(); d-- > 0;) {
          address += left % each.dimensions[d].extent * each.dimensions[d].stride_bytes;
          left /= each.dimensions[d].extent;
        }
      }
    }
    return all;
  };
  const auto all = addresses_in({&whole, 1});
  for (auto begin = all.begin(); begin != all.end(); ++begin) {
    for (auto end = begin + 1; end <= all.end() - 1; ++end) {
      const auto parts = views_of_range(whole, begin - all.begin(), end - begin);
      ASSERT_EQ(addresses_in(parts), std::vector(begin, end));
      ASSERT_LE(parts.size(), 7U);
    }
  }
}

}  // namespace
