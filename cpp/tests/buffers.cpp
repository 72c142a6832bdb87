#include "support.hpp"

#include <atomic>
#include <future>

namespace {

using buffers = on_a_stream;
using bytes = std::vector<std::uint8_t>;
using sc::testing::stall;

constexpr std::chrono::milliseconds moment{20};

sc::buffer filled(std::size_t nbytes, std::uint8_t value, sc::stream_ref stream) {
  const bytes source(nbytes, value);
  return sc::to_device({source.data(), nbytes}, stream).result;
}

bytes contents(const sc::buffer& source, sc::stream_ref stream) {
  bytes host(source.size());
  sc::copy({host.data(), host.size()}, source, stream);
  return host;
}

template <class Destination>
constexpr bool can_write =
    requires(sc::view src) { sc::copy(std::declval<Destination>(), src, sc::stream_ref{}); };
static_assert(can_write<sc::buffer&> && can_write<sc::view> && !can_write<const sc::buffer&>);

template <class Pointer>
constexpr bool can_write_at =
    requires(Pointer dst, sc::view src) { sc::copy({dst, 4}, src, sc::stream_ref{}); };
static_assert(can_write_at<int*> && !can_write_at<const int*>);

TEST_F(buffers, a_view_of_const_memory_is_refused_as_a_destination) {
  const bytes constant(4, 1);
  const sc::view target{constant.data(), 4};
  EXPECT_THROW(sc::copy(target, filled(4, 7, stream), stream), std::invalid_argument);
  EXPECT_EQ(constant, bytes(4, 1));
}

TEST_F(buffers, a_write_follows_a_read_on_another_stream) {
  const sc::stream reader;
  sc::buffer array = filled(64, 1, stream);
  const auto result = pinned_filled(64, 0);
  const auto sevens = pinned_filled(64, 7);
  stall held{reader, a_minute};
  sc::copy({result.get(), 64}, array, reader, {.held = result});
  EXPECT_FALSE(sc::copy(array, {sevens.get(), 64}, stream, {.held = sevens}).wait_for(moment));
  held.release();
  EXPECT_EQ(contents(array, stream), bytes(64, 7));
  EXPECT_EQ(*result, 1);
}

TEST_F(buffers, memory_comes_back_only_after_its_consumer_has_run) {
  const sc::stream consumer;
  ASSERT_TRUE(eventually([] { return sc::stats().device_in_use == 0; }));
  sc::buffer array = filled(256, 1, stream);
  array.hand_over({consumer});
  stall held{consumer, a_minute};
  array = {};
  sc::synchronize(stream);
  EXPECT_EQ(sc::stats().device_in_use, 256U);
  held.release();
  EXPECT_TRUE(eventually([] { return sc::stats().device_in_use == 0; }));
}

struct counting_resource final : sc::memory_resource {
  sc::buffer backing;
  std::atomic<int> live{};

  void* allocate(std::size_t nbytes, sc::stream_ref stream) override {
    ++live;
    backing = sc::buffer{nbytes, stream};
    return backing.data();
  }
  void deallocate(void*, std::size_t, sc::stream_ref) noexcept override { --live; }
};

TEST_F(buffers, a_resource_gets_its_memory_back_once_no_work_needs_it) {
  const auto resource = std::make_shared<counting_resource>();
  const auto source = pinned_filled(64, 7);
  stall held{stream, a_minute};
  const auto done =
      sc::to_device({source.get(), 64}, stream, {{.held = source}, {.resource = resource}}).done;
  EXPECT_FALSE(done.wait_for(moment));
  EXPECT_EQ(resource->live, 1);
  held.release();
  EXPECT_TRUE(eventually([&] { return resource->live == 0; }));
}

TEST_F(buffers, a_continuation_runs_when_the_transfer_is_done) {
  const auto failed = std::make_shared<std::promise<bool>>();
  auto outcome = failed->get_future();
  stall held{stream, a_minute};
  sc::keep_alive(stream, {}).on_completion([failed](const std::exception_ptr& error) {
    failed->set_value(error != nullptr);
  });
  EXPECT_EQ(outcome.wait_for(moment), std::future_status::timeout);
  held.release();
  ASSERT_EQ(outcome.wait_for(a_minute), std::future_status::ready);
  EXPECT_FALSE(outcome.get());
}

TEST_F(buffers, take_added_rows_in_program_order) {
  const std::array<int, 6> values{1, 2, 10, 20, 100, 200};
  const std::array<std::int64_t, 3> index{1, 0, 1};
  const sc::stream other;
  for (const bool deterministic : {false, true}) {
    sc::buffer table = filled(16, 0, stream);
    const sc::rows dst{table.data(), 2, 8, sc::row_index{index.data(), 3}, true, table.id()};
    const sc::rows src{const_cast<int*>(values.data()), 3, 8};
    constexpr sc::row_format format{sc::element_type::int32, 2};
    const sc::add_plan chosen = sc::explain_add(dst, src, format, other, {deterministic});
    EXPECT_EQ(chosen.route, deterministic ? sc::add_route::grouped : sc::add_route::scalar_atomics);
    EXPECT_TRUE(chosen.staged);
    sc::add_rows(dst, src, format, other, {deterministic});
    std::array<int, 4> sums{};
    sc::copy({sums.data(), sizeof sums}, table, stream);
    EXPECT_EQ(sums, (std::array{10, 20, 101, 202}));
  }
}

TEST_F(buffers, threads_share_hand_over_and_drop_them) {
  const sc::buffer shared = filled(4096, 7, stream);
  std::array<std::jthread, 8> threads;
  for (std::size_t rank = 0; rank < threads.size(); ++rank) {
    threads.at(rank) = std::jthread{[&, rank] {
      for (std::size_t turn = 0; turn < 40; ++turn) {
        const sc::stream own;
        const sc::stream_ref user = rank % 2 == 0 ? own : sc::stream_ref::from_integer(2);
        shared.hand_over({user});
        const sc::buffer copied = sc::to_device(shared, stream).result;
        copied.hand_over({user});
        filled(100'000, 9, user).hand_over({stream});
        ASSERT_EQ(contents(copied, user), bytes(4096, 7));
      }
    }};
  }
}

}  // namespace
