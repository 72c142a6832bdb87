#include "plan/add.hpp"

#include "kernels/add/grouped.hpp"
#include "support/basics.hpp"
#include "support/message.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace streamcopy {
namespace detail {
namespace {

using kernels::sample_arguments;

constexpr std::size_t most_grouped_rows = 4'000'000'000;  // Entries are 32 bits wide.

struct verdict {
  bool applies;
  const char* reason;
};

constexpr verdict takes(const char* reason) noexcept { return {true, reason}; }
constexpr verdict declines(const char* reason) noexcept { return {false, reason}; }

bool fits_grouping(const add_shape& shape) noexcept {
  return std::max({shape.count, shape.dst_rows, shape.src_rows}) <= most_grouped_rows;
}

/// Below this, the grouped route's steps take longer than atomics can.
bool repays_sorting(const add_shape& shape) noexcept {
  return fits_grouping(shape) && shape.count >= sample_arguments::samples &&
         (shape.count >= 32768 || shape.count * shape.row_bytes() >= 16 * mib);
}

const char* why_no_vectors(const add_shape& shape) noexcept {
  if (shape.format.type > element_type::float32) return "it serves float16, bfloat16 and float32";
  if (shape.row_bytes() % 16 != 0) return "a row is no multiple of 16 bytes";
  return shape.src_alignment < 16 ? "src is not aligned to 16 bytes" : nullptr;
}

bool sums_vectors(const add_shape& shape) noexcept {
  return why_no_vectors(shape) == nullptr && shape.dst_alignment == 16;
}

/// What the GPU does for a device index.
bool has_hot_row(const add_shape& shape) {
  const sample_arguments sampling{.count = shape.count};
  std::vector<unsigned short> seen(std::size_t{1} << sample_arguments::bucket_bits);
  for (unsigned i = 0; i < sample_arguments::samples; ++i) {
    ++seen[sample_arguments::bucket(shape.numbers[sampling.position(i)])];
  }
  return std::ranges::max(seen) >= hot_samples(shape);
}

const char* why_only_grouped(const add_shape& shape) noexcept {
  if (shape.deterministic) return "the call is deterministic";
  if (shape.dst_on_host) return "dst is in pinned memory";
  return shape.dst_alignment < size_of(shape.format.type) ? "dst is not aligned to its elements"
                                                          : nullptr;
}

verdict by_grouping(const add_shape& shape, const add_facts& facts) {
  if (const char* need = why_only_grouped(shape)) {
    if (fits_grouping(shape)) return takes(need);
    refuse(need, ", so the rows must be grouped, which takes at most ", most_grouped_rows,
           " of them; split the call");
  }
  if (!fits_grouping(shape)) return declines("there are too many rows");
  if (facts.forced == add_route::grouped) return takes("add_route asks for it");
  if (facts.forced != add_route::none) return declines("add_route asks for a later one");
  if (!repays_sorting(shape)) return declines("the call is too small to repay a sort");
  // Atomics move about half the bytes a second that loads do, and a sort costs some 150 a row.
  if (sums_vectors(shape) && shape.row_bytes() >= 512 &&
      shape.count * shape.row_bytes() >= 256 * mib) {
    return takes("there are so many wide rows that a sort pays");
  }
  if (!shape.numbers.empty() && has_hot_row(shape)) return takes("the index has hot rows");
  return declines(shape.device_index ? "it takes over only if the GPU finds hot rows in the index"
                                     : "the index has no hot rows");
}

verdict by_bulk_reduce(const add_shape& shape, const add_facts& facts) {
  if (facts.forced > add_route::bulk_reduce) return declines("add_route asks for a later one");
  if (facts.compute_major < 9) return declines("it needs compute capability 9.0");
  if (const char* why = why_no_vectors(shape)) return declines(why);
  if (shape.dst_alignment < 16) return declines("dst is not aligned to 16 bytes");
  if (facts.forced == add_route::bulk_reduce) return takes("add_route asks for it");
  if (!facts.use_bulk_reduce) return declines("use_bulk_reduce is off");
  return takes("both sides are aligned to 16 bytes");
}

verdict by_vector_atomics(const add_shape& shape, const add_facts& facts) {
  if (facts.forced > add_route::vector_atomics) return declines("add_route asks for a later one");
  if (const char* why = why_no_vectors(shape)) return declines(why);
  if (shape.dst_alignment < 4) return declines("dst is not aligned to 4 bytes");
  if (shape.format.type == element_type::bfloat16 && facts.compute_major < 9) {
    return declines("for bfloat16 it needs compute capability 9.0");
  }
  return takes("src is aligned to 16 bytes, and dst to 4");
}

verdict by_scalar_atomics(const add_shape&, const add_facts&) { return takes("they always apply"); }

struct add_candidate {
  const char* name;
  verdict (*judge)(const add_shape&, const add_facts&);
};

// In the order of `add_route`. The first that applies wins.
constexpr std::array add_routes{
    add_candidate{"none",
                  [](const add_shape& shape, const add_facts&) {
                    return verdict{shape.count == 0 || shape.format.width == 0,
                                   "there is nothing to add"};
                  }},
    add_candidate{"grouped", by_grouping},
    add_candidate{"bulk reduce", by_bulk_reduce},
    add_candidate{"vector atomics", by_vector_atomics},
    add_candidate{"scalar atomics", by_scalar_atomics},
};

}  // namespace

add_plan choose_add_route(const add_shape& shape, const add_facts& facts) {
  add_plan found;
  for (std::size_t i = 0; i < add_routes.size(); ++i) {
    const auto [applies, reason] = add_routes[i].judge(shape, facts);
    found.route = static_cast<add_route>(i);
    found.reasons[i] = reason;
    if (applies) break;
  }
  found.groups_if_hot = found.route > add_route::grouped && facts.forced == add_route::none &&
                        shape.device_index && repays_sorting(shape);
  return found;
}

unsigned hot_samples(const add_shape& shape) noexcept {
  constexpr std::size_t above_chance = 10;
  constexpr std::size_t ns_an_atomic = 5;  // Those on one address take turns.
  const std::size_t grouped_ns = 45'000 + (shape.count * (100 + shape.row_bytes()) / 2500);
  // A 16-bit sum stops growing after some hundreds of terms, long before atomics get slow.
  const std::size_t hot_rows = size_of(shape.format.type) == 2 ? 256 : grouped_ns / ns_an_atomic;
  return static_cast<unsigned>(std::clamp<std::size_t>(
      hot_rows * sample_arguments::samples / shape.count, above_chance, sample_arguments::samples));
}

grouping::grouping(const add_shape& shape) : by_vectors{sums_vectors(shape)} {
  using kernels::sort_pass;
  const auto reserve = [&](std::size_t nbytes) {
    return std::exchange(scratch_bytes, scratch_bytes + round_up(nbytes, 256));
  };
  const std::size_t row_bits = std::bit_width(std::max<std::size_t>(shape.dst_rows, 2) - 1);
  passes = static_cast<unsigned>(divide_up(row_bits, sort_pass::most_bits));
  bits_a_pass = std::max(static_cast<unsigned>(divide_up(row_bits, passes)), 5U);
  state_at = reserve(kernels::grouping_state::nbytes);
  totals_at = reserve(kernels::warp_size * sizeof(unsigned));
  table_at = reserve((divide_up(shape.count, sort_pass::tile) << bits_a_pass) * sizeof(unsigned));
  for (std::size_t& each : entries_at) each = reserve(shape.count * sizeof(kernels::entry));

  // The spans fix the order of a sum, so they depend on neither the GPU nor the alignment.
  constexpr std::size_t bytes_that_fill_a_gpu = 2 * mib;
  std::size_t span = std::clamp<std::size_t>(
      std::bit_floor(shape.count * shape.row_bytes() / bytes_that_fill_a_gpu), 16, 64);
  const std::size_t sum_bytes = std::max<std::size_t>(size_of(shape.format.type), 4);
  std::size_t count = shape.count;
  for (; count > span; span = 32) {
    const std::size_t slots = 2 * divide_up(count, span);
    levels.push_back({std::exchange(count, slots), span, reserve(slots * sizeof(kernels::entry)),
                      reserve(slots * shape.format.width * sum_bytes)});
  }
  levels.push_back({count, count, 0, 0});
}

}  // namespace detail

std::string to_string(const add_plan& chosen) {
  using detail::add_routes;
  const auto taken = static_cast<std::size_t>(chosen.route);
  std::string text = detail::message(add_routes.at(taken).name, ": ", chosen.reasons.at(taken));
  for (std::size_t i = 1; i < taken; ++i) {
    text += detail::message("; not ", add_routes[i].name, ", as ", chosen.reasons[i]);
  }
  return text;
}

}  // namespace streamcopy
