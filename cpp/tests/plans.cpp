// Plans are made from facts alone, with no driver.
#include "plan/add.hpp"
#include "plan/request.hpp"
#include "support.hpp"
#include "support/limits.hpp"

#include <fstream>

namespace {

using namespace sc::detail;

constexpr memory_facts first_gpu = own_device_memory(0);
constexpr memory_facts second_gpu = own_device_memory(1);

plan plan_scattered(const memory_facts& src, const call_facts& facts, std::size_t nbytes = 64) {
  request asked{facts, 100};
  for (std::uintptr_t i = 1; i <= 100; ++i) {
    asked.add({{at_offset((101 - i) * mib), at_offset(i * nbytes), nbytes}, &first_gpu, &src}, {});
  }
  plan made;
  std::move(asked).move_into(made);
  return made;
}

/// A letter for each step, in the order of the variant.
std::string steps_of(const plan& made) {
  std::string letters;
  for (const step& each : made.steps) letters += std::string_view{"cbxklzswh"}.at(each.index());
  return letters;
}

TEST(plans, are_flat_lists_of_steps) {
  call_facts facts{.kernels = {.refusal = nullptr}, .upload = {4, 64 * kib}};
  EXPECT_EQ(steps_of(plan_scattered(own_pinned_memory, facts)), "lk");  // Load a table, and launch.
  EXPECT_EQ(steps_of(plan_scattered(pageable_memory, facts)), "slk");   // The same, staged.
  const plan through_scratch = plan_scattered(own_pinned_memory, facts, 64 * kib);
  EXPECT_EQ(steps_of(through_scratch), "clk");
  EXPECT_EQ(through_scratch.scratch_bytes, 6400 * kib);
  facts.has_scratch = false;
  EXPECT_EQ(steps_of(plan_scattered(own_pinned_memory, facts, 64 * kib)), "lk");
  facts.kernel = sc::kernel_use::never;
  EXPECT_EQ(steps_of(plan_scattered(own_pinned_memory, facts)), "b");
}

TEST(plans, take_the_first_route_that_applies) {
  call_facts facts{.kernels = {.refusal = nullptr}, .upload = {4, 4096}};
  EXPECT_EQ(plan_scattered(own_pinned_memory, facts).summary.api, sc::api::kernel);
  EXPECT_TRUE(plan_scattered(pageable_memory, facts).summary.staged);
  EXPECT_STREQ(plan_scattered(second_gpu, facts).summary.reason, by_peer_call.reason);
  facts.kernels.stream_busy = true;
  EXPECT_EQ(plan_scattered(own_pinned_memory, facts).summary.api, sc::api::memcpy_batch_async);
  facts.stream.capturing = true;
  EXPECT_EQ(plan_scattered(own_pinned_memory, facts).summary.api, sc::api::memcpy_async);
}

TEST(plans, group_rows_only_where_that_can_win) {
  add_shape shape{.format = {sc::element_type::float32, 16},
                  .count = 4096,
                  .dst_rows = 1000,
                  .src_rows = 4096,
                  .device_index = true};
  EXPECT_EQ(choose_add_route(shape, {}).route, sc::add_route::vector_atomics);
  EXPECT_FALSE(choose_add_route(shape, {}).groups_if_hot);
  shape.count = 1 << 20;
  EXPECT_TRUE(choose_add_route(shape, {}).groups_if_hot);
  shape.format.width = 128;
  EXPECT_EQ(choose_add_route(shape, {}).route, sc::add_route::grouped);
  shape.dst_rows = 5'000'000'000;
  EXPECT_EQ(choose_add_route(shape, {.use_bulk_reduce = true}).route, sc::add_route::bulk_reduce);
  shape.deterministic = true;
  EXPECT_THROW(static_cast<void>(choose_add_route(shape, {})), std::invalid_argument);
}

TEST(plans, keep_the_largest_grouping_within_the_kernels_tables) {
  constexpr std::size_t most = 4'000'000'000;
  const grouping largest{
      {.format = {sc::element_type::float16, 1}, .count = most, .dst_rows = most}};
  EXPECT_EQ(largest.passes, 4);
  EXPECT_EQ(largest.levels.size(), 8);
  EXPECT_LT(largest.scratch_bytes, 17 * most);
}

TEST(limits, come_from_the_processs_own_group_and_its_parents) {
  const auto root =
      std::filesystem::path{testing::TempDir()} / ("cgroup" + std::to_string(getpid()));
  const auto write = [&](const char* name, const char* text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream{root / name} << text;
  };
  write("own", "0::/jobs/ours\n");
  write("cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(root / "own", root), std::nullopt);
  write("jobs/ours/cpu.max", "350000 100000\n");
  EXPECT_EQ(cpu_quota(root / "own", root), 4U);
  write("jobs/cpu.max", "200000 100000\n");
  EXPECT_EQ(cpu_quota(root / "own", root), 2U);
  write("older", "5:memory:/other\n3:cpu,cpuacct:/ours\n");
  write("cpu/ours/cpu.cfs_quota_us", "300000\n");
  write("cpu/ours/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cpu_quota(root / "older", root), 3U);

  write("jobs/ours/memory.max", "1000\n");
  write("jobs/ours/memory.current", "900\n");
  write("jobs/ours/memory.stat", "anon 300\nactive_file 100\nslab_reclaimable 500\n");
  EXPECT_EQ(memory_room(root / "own", root), 700U);
  write("memory/other/memory.limit_in_bytes", "1000\n");
  write("memory/other/memory.usage_in_bytes", "900\n");
  write("memory/other/memory.kmem.usage_in_bytes", "200\n");
  write("memory/other/memory.stat", "total_inactive_file 100\n");
  EXPECT_EQ(memory_room(root / "older", root), 400U);
  std::filesystem::remove_all(root);
}

}  // namespace
