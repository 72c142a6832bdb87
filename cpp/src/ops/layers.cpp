#include <streamcopy/layers.hpp>

#include "driver/pointers.hpp"
#include "layout/overlap.hpp"
#include "ops/row_call.hpp"

#include <algorithm>
#include <numeric>

namespace streamcopy {
namespace detail {
namespace {

/// One side, with the extents of the whole stack.
struct stack {
  const layered_rows& given;
  const char* name;
  std::vector<std::size_t> shape;

  stack(const layered_rows& operand, const char* side_name, std::size_t axis)
      : given{operand}, name{side_name} {
    if (given.stacked ? given.layers.empty() : given.layers.size() != 1) {
      refuse(name, " has ", given.layers.size(), " layers; pass one, or a stack of at least one");
    }
    const view& first = given.layers.front();
    if (given.stacked) shape.push_back(given.layers.size());
    for (const dimension& each : first.dimensions) shape.push_back(each.extent);
    if (axis >= shape.size())
      refuse("axis is ", axis, " but ", name, " has ", shape.size(), " axes");
    for (const view& each : given.layers) {
      if (each.run_bytes == first.run_bytes &&
          std::ranges::equal(each.dimensions, first.dimensions, {}, &dimension::extent,
                             &dimension::extent)) {
        continue;
      }
      refuse(name, "[", &each - &first, "] differs in shape from ", name, "[0]; they have ",
             each.nbytes(), " and ", first.nbytes(), " bytes");
    }
  }

  [[nodiscard]] std::size_t row_bytes(std::size_t axis) const {
    std::size_t total = given.layers.front().run_bytes;
    for (std::size_t i = 0; i < shape.size(); ++i) total *= i != axis ? shape[i] : 1;
    return total;
  }

  /// What lies at one position of the first axis.
  [[nodiscard]] view at(std::uint64_t position) const {
    return given.stacked ? given.layers[position] : slice_of(given.layers.front(), 0, position);
  }

  [[nodiscard]] operand_name name_of(std::size_t layer) const {
    return {name, given.stacked ? layer : operand_name::no_index};
  }
};

/// Calls `visit(dst, src)` for each part of their elements.
template <class Visit>
void for_each_part(const view& dst, const view& src, std::span<const row_part> parts, Visit visit) {
  if (parts.empty()) visit(dst, src);
  for (const row_part part : parts) {
    const auto narrowed = [&](view whole) {
      whole.data = static_cast<std::byte*>(whole.data) + part.offset_bytes;
      whole.run_bytes = part.nbytes;
      return whole;
    };
    visit(narrowed(dst), narrowed(src));
  }
}

/// With the stack's own axis indexed, each row is a view like any other.
transfer copy_whole_layers(row_call& call, const stack& dst, const stack& src,
                           std::span<const row_part> parts) {
  if (call.dst.device_index || call.src.device_index) {
    call.read_indices_on_host("choosing layers by a device index waits for the stream, which");
  }
  const bool rows_known = call.options.explain_only == nullptr || !call.dst.device_index;
  std::vector<view> dsts;
  std::vector<view> srcs;
  auto bad_index = call.for_each_position([&](std::size_t i) {
    if (!rows_known && i > 0) return;
    for_each_part(dst.at(call.dst.row(i)), src.at(call.src.row(i)), parts,
                  [&](const view& to, const view& from) {
                    dsts.push_back(to);
                    srcs.push_back(from);
                  });
  });
  transfer done = copy_batch(dsts, srcs, call.stream.ref(), std::move(call.options));
  transfer_access::watch_for(done, std::move(bad_index));
  return done;
}

/// Looks the layers up, and sorts them into groups.
class layer_reader {
 public:
  explicit layer_reader(row_call& call)
      : call_{call}, dst_memory_{{call.stream, true}}, src_memory_{{call.stream, false}} {}

  void add(const view& dst, const view& src, std::size_t axis, operand_name dst_name,
           operand_name src_name) {
    const byte_range written = bounds_of(dst);
    const byte_range read = bounds_of(src);
    const auto& to = dst_memory_.inspect(written.begin, written.nbytes, dst_name, dst.on_device);
    const auto& from = src_memory_.inspect(read.begin, read.nbytes, src_name, src.on_device);
    report_read(src.was_read, to, from, call_.options.read, call_.stream.capturing());
    written_.push_back({written, 0});
    read_.push_back(read);
    in_place_ = in_place_ && dst.data == src.data && dst.dimensions == src.dimensions;
    if (dst.within.state != nullptr) call_.uses.push_back({dst.within.state, access::write});
    if (src.within.state != nullptr) call_.uses.push_back({src.within.state, access::read});

    const auto alike = [](const view& one, const view& other) {
      return one.run_bytes == other.run_bytes && one.dimensions == other.dimensions;
    };
    if (call_.groups.empty() || !alike(dst, last_dst_) || !alike(src, last_src_)) {
      last_dst_ = dst;
      last_src_ = src;
      layout row = pair_up(without_axis(dst, axis), without_axis(src, axis));
      row.arrange(on_host(from.kind) ? side::src : side::dst);
      call_.groups.push_back(
          {std::move(row),
           {0, dst.dimensions[axis].stride_bytes, src.dimensions[axis].stride_bytes}});
    }
    layer_group& group = call_.groups.back();
    const auto moved = [](const std::byte* origin, const view& now, const view& first) {
      return reinterpret_cast<std::byte*>(address_of(origin) + address_of(now.data) -
                                          address_of(first.data));
    };
    group.layers.push_back(
        {moved(group.row.dst, dst, last_dst_), moved(group.row.src, src, last_src_), &to, &from});
  }

  /// Throws if a selected row of the source lies in one that is written.
  void refuse_dependence() {
    if (!bounds_may_meet()) return;
    std::vector<layer_group> groups = call_.groups;
    if (in_place_) {  // One run then stands for its whole row.
      groups.resize(1);
      groups[0].layers.resize(1);
      groups[0].row.axes.clear();
    }
    if (shape_of(groups, call_.dst.selected(), 0).count > most_runs_as_pieces) {
      refuse("dst and src share a range of memory, in too many parts to compare; copy fewer rows");
    }
    std::vector<tagged_range> runs;
    for_each_run(groups,
                 [&](byte_range to, byte_range, std::size_t i) { runs.push_back({to, i}); });
    const destination_set destinations{std::move(runs)};
    for_each_run(groups, [&](byte_range, byte_range from, std::size_t i) {
      if (const auto writer = destinations.meeting(from)) {
        refuse_dependent_rows(call_.src.row(i), call_.dst.row(*writer));
      }
    });
  }

 private:
  bool bounds_may_meet() {
    std::ranges::sort(written_, {}, [](const tagged_range& each) { return each.range.begin; });
    std::vector<tagged_range> joined;
    for (const tagged_range& each : written_) {
      if (joined.empty() || !joined.back().range.meets(each.range)) joined.push_back(each);
      byte_range& last = joined.back().range;
      last.nbytes = std::max(last.nbytes, each.range.begin + each.range.nbytes - last.begin);
    }
    const destination_set all{std::move(joined)};
    return std::ranges::any_of(read_,
                               [&](byte_range each) { return all.meeting(each).has_value(); });
  }

  template <class Visit>
  void for_each_run(std::span<const layer_group> groups, Visit visit) const {
    long_loop loop;
    for (std::size_t i = 0; i < call_.dst.selected(); ++i) {
      for (const layer_group& group : groups) {
        group.for_each_run(call_.dst.row(i), call_.src.row(i),
                           [&](const std::byte* to, const std::byte* from, const layer_pair&) {
                             loop.step();
                             visit({address_of(to), group.row.run_bytes},
                                   {address_of(from), group.row.run_bytes}, i);
                           });
      }
    }
  }

  row_call& call_;
  memory_cache dst_memory_;
  memory_cache src_memory_;
  std::vector<tagged_range> written_;
  std::vector<byte_range> read_;
  view last_dst_;
  view last_src_;
  bool in_place_{true};
};

/// Puts the pairs in the order of the host's rows, if those are one range. It is then copied as
/// one.
void follow_host_order(row_call& call) {
  const layer_pair& first = call.groups.front().layers.front();
  row_operand& host = on_host(first.dst_memory->kind) ? call.dst : call.src;
  row_operand& far = &host == &call.dst ? call.src : call.dst;
  if (host.numbers.empty() || std::ranges::is_sorted(host.numbers)) return;
  const auto [lowest, highest] = std::ranges::minmax(host.numbers);
  if (highest - lowest + 1 != host.numbers.size()) return;
  row_numbers partners(host.numbers.size(), UINT64_MAX);
  for (std::size_t i = 0; i < partners.size(); ++i) partners[host.numbers[i] - lowest] = far.row(i);
  if (std::ranges::find(partners, UINT64_MAX) != partners.end()) return;  // A source row repeats.
  std::iota(host.numbers.begin(), host.numbers.end(), lowest);
  far.numbers = std::move(partners);
}

void check_geometry(const stack& dst, const stack& src, std::size_t axis,
                    std::span<const row_part> parts) {
  for (std::size_t i = 0; i < axis; ++i) {
    if (dst.shape[i] == src.shape[i]) continue;
    const bool layers = i == 0 && (dst.given.stacked || src.given.stacked);
    refuse("dst has ", dst.shape[i], layers ? " layers" : message(" entries on axis ", i),
           " but src has ", src.shape[i], "; the axes before axis ", axis, " are copied whole");
  }
  if (dst.row_bytes(axis) != src.row_bytes(axis)) {
    refuse("a row of src has ", src.row_bytes(axis), " bytes but a row of dst has ",
           dst.row_bytes(axis), "; slice one to match");
  }
  const std::size_t item_bytes = dst.given.layers.front().run_bytes;
  if (!parts.empty() && src.given.layers.front().run_bytes != item_bytes) {
    refuse("dst has records with gaps, so src must have the same records; view it as those");
  }
  check_parts(parts, item_bytes);
  refuse_shared_layers(dst.given.layers, dst.given.stacked);
}

}  // namespace
}  // namespace detail

transfer copy_rows(const layered_rows& dst_rows, const layered_rows& src_rows, std::size_t axis,
                   stream_ref stream, batch_options options) {
  using namespace detail;
  const stack dst{dst_rows, "dst", axis};
  const stack src{src_rows, "src", axis};
  const std::span<const row_part> parts = std::exchange(options.parts, {});
  check_geometry(dst, src, axis, parts);
  const stream_scope scope{
      stream, implied_device(stream, dst_rows.layers.front().data, src_rows.layers.front().data)};
  row_call call{{{.count = dst.shape[axis], .index = dst_rows.index}, 0, side::dst, scope},
                {{.count = src.shape[axis], .index = src_rows.index}, 0, side::src, scope},
                dst.row_bytes(axis),
                scope,
                options,
                gather_facts(scope, options.kernel)};
  check_pairing(call.dst, call.src, 0);
  check_distinct(call.dst.numbers, dst.shape[axis]);
  if (call.dst.selected() == 0) call.row_bytes = 0;
  if (call.row_bytes == 0) return call.run();
  const bool stacked = dst_rows.stacked || src_rows.stacked;
  // With no rows on one side, a device index can only be out of range.
  if ((stacked && axis == 0) || dst.shape[axis] == 0 || src.shape[axis] == 0) {
    return copy_whole_layers(call, dst, src, parts);
  }

  layer_reader layers{call};
  for (std::size_t part = 0; part < std::max<std::size_t>(parts.size(), 1); ++part) {
    for (std::size_t i = 0; i < (stacked ? dst.shape[0] : 1); ++i) {
      for_each_part(
          stacked ? dst.at(i) : dst_rows.layers[0], stacked ? src.at(i) : src_rows.layers[0],
          parts.empty() ? parts : parts.subspan(part, 1), [&](const view& to, const view& from) {
            layers.add(to, from, axis - (stacked ? 1 : 0), dst.name_of(i), src.name_of(i));
          });
    }
  }
  if (!call.dst.device_index && !call.src.device_index) {
    layers.refuse_dependence();
    follow_host_order(call);
  }
  return call.run();
}

}  // namespace streamcopy
