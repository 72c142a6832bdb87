// The pure parts, which need no driver.
#include "layout/layout.hpp"
#include "memory/arena.hpp"
#include "plan/staging.hpp"
#include "staging/byte_copy.hpp"
#include "support.hpp"

#include <streamcopy/detail/inline_vector.hpp>

#include <random>

namespace {

using namespace sc::detail;
using sc::route;

TEST(rule, takes_the_first_row_that_matches) {
  EXPECT_EQ(sc::choose_route(0, {}, {}), route::none);
  EXPECT_EQ(sc::choose_route(0, {.legacy = true}, {.use_batch = false}), route::none);
  EXPECT_EQ(sc::choose_route(1, {}, {.use_batch = false}), route::plain);
  EXPECT_EQ(sc::choose_route(1, {.legacy = true}, {}), route::plain);
  EXPECT_EQ(sc::choose_route(1, {.capturing = true}, {}), route::plain);
  EXPECT_EQ(sc::choose_route(131072, {}, {}), route::batch_overlap);
  EXPECT_EQ(sc::choose_route(131073, {}, {}), route::batch);
}

TEST(staging, gives_pageable_memory_to_the_driver_only_in_a_graph) {
  using enum memory_kind;
  using enum sc::read_mode;
  EXPECT_EQ(choose_staging(device, pageable, automatic, false), staging::in);
  EXPECT_EQ(choose_staging(pageable, device, automatic, false), staging::out);
  EXPECT_EQ(choose_staging(pageable, pinned, automatic, false), staging::host_only);
  EXPECT_EQ(choose_staging(device, pinned, automatic, false), staging::none);
  EXPECT_EQ(choose_staging(device, pageable, automatic, true), staging::none);
  EXPECT_EQ(choose_staging(device, pinned, now, true), staging::in);
}

TEST(partitions, cover_each_byte_once_within_the_limit) {
  for (const std::size_t limit : {1, 4, 5, 17, 35, 1000}) {
    std::vector<std::byte> memory(1000);
    std::vector<int> visits(memory.size());
    const partition parts{{memory.data(), memory.data(), 5, {{3, 200, 0}, {7, 10, 0}}}, limit};
    for (std::size_t i = 0; i < parts.count(); ++i) {
      const layout part = parts.part(i);
      EXPECT_LE(part.nbytes(), limit);
      for_each_point(part, part.axes, [&](std::byte* dst, const std::byte*) {
        for (std::size_t j = 0; j < part.run_bytes; ++j) ++visits.at(dst - memory.data() + j);
      });
    }
    EXPECT_EQ(std::ranges::count(visits, 1), 105);
    EXPECT_EQ(std::ranges::count(visits, 0), 895);
  }
}

TEST(arenas, never_hand_out_a_range_twice_and_join_what_comes_back) {
  constexpr std::size_t nbytes = 1 << 16;
  std::vector<std::byte> memory(nbytes);
  arena slabs{nbytes};
  slabs.add({memory.data(), nbytes}, 0);
  std::vector<arena::range> taken;
  std::mt19937 random{1};
  for (int turn = 0; turn < 5000; ++turn) {
    const std::size_t size = 1 + (random() % 3000);
    if (const auto next = random() % 2 == 0 ? slabs.take(size) : arena::range{}; !next.empty()) {
      ASSERT_GE(next.size(), size);
      for (const auto& each : taken) {
        ASSERT_TRUE(next.end() <= each.begin() || each.end() <= next.begin());
      }
      taken.push_back(next);
    } else if (!taken.empty()) {
      std::swap(taken[random() % taken.size()], taken.back());
      slabs.give(taken.back());
      taken.pop_back();
    }
  }
  for (const auto& each : taken) slabs.give(each);
  EXPECT_EQ(slabs.take(nbytes).data(), memory.data());
}

TEST(byte_copies, move_exactly_the_range_at_any_alignment) {
  std::vector<std::byte> src(40'000);
  std::mt19937 random{1};
  std::ranges::generate(src, [&] { return static_cast<std::byte>(random() | 1U); });
  for (const cache_use how : {cache_use{true, false}, {false, true}, {true, true}}) {
    for (const std::size_t nbytes : {0, 1023, 1024, 16'384, 16'447, 39'000}) {
      for (std::ptrdiff_t offset = 0; offset <= 64; ++offset) {
        std::vector<std::byte> dst(src.size());
        std::vector<std::byte> expected = dst;
        std::copy_n(src.begin() + 3, nbytes, expected.begin() + offset);
        copy_bytes(dst.data() + offset, src.data() + 3, nbytes, how);
        publish(how);
        ASSERT_TRUE(dst == expected) << nbytes << " bytes at " << offset;
      }
    }
  }
}

TEST(inline_vectors, keep_their_elements_when_they_grow_move_and_shrink) {
  const auto counted = std::make_shared<int>();
  for (const std::size_t count : {0, 2, 3, 100}) {
    inline_vector<std::shared_ptr<int>, 2> first;
    for (std::size_t i = 0; i < count; ++i) first.push_back(i % 2 == 0 ? counted : nullptr);
    auto second = first;
    const auto third = std::move(first);
    EXPECT_TRUE(second == third && third.size() == count);
    second.erase_if([](const auto& each) { return !each; });
    EXPECT_EQ(second.size(), (count + 1) / 2);
    EXPECT_EQ(counted.use_count(), 1 + (2 * second.size()));
  }
  EXPECT_EQ(counted.use_count(), 1);
}

TEST(sizes, are_binary) {
  EXPECT_EQ(sc::detail::parse_size("1.5 MiB", "x"), 1572864U);
  EXPECT_EQ(sc::detail::parse_size("0.1MiB", "x"), 104857U);
  for (const char* bad : {"", "1.5", "-1", "1e3", "12kB", "1.024KiB", "99999999999TiB"}) {
    EXPECT_THROW(static_cast<void>(sc::detail::parse_size(bad, "x")), std::invalid_argument) << bad;
  }
}

template <class Source>
constexpr bool borrows_value =
    requires(int* dst) { sc::copy_value_async(dst, std::declval<Source>(), sc::stream_ref{}); };
static_assert(borrows_value<int&> && !borrows_value<int> && !borrows_value<long&>);

template <class Source>
constexpr bool borrows_range =
    requires(int* dst) { sc::copy_from(dst, std::declval<Source>(), sc::stream_ref{}); };
static_assert(borrows_range<std::vector<int>&> && borrows_range<std::span<int>>);
static_assert(!borrows_range<std::vector<int>> && !borrows_range<std::vector<long>&>);

}  // namespace
