#include <streamcopy/add.hpp>

#include "driver/devices.hpp"
#include "driver/pointers.hpp"
#include "kernels/launch.hpp"
#include "layout/overlap.hpp"
#include "ops/execute.hpp"
#include "ops/execute_add.hpp"
#include "ops/row_operand.hpp"
#include "support/config.hpp"
#include "support/trace.hpp"

#include <bit>

namespace streamcopy {

using namespace detail;

namespace {

std::size_t alignment_of(std::uintptr_t address, std::ptrdiff_t pitch_bytes) noexcept {
  return std::size_t{1} << std::countr_zero(address | static_cast<std::size_t>(pitch_bytes) | 16U);
}

std::size_t alignment_of(const row_operand& side) noexcept {
  return alignment_of(address_of(side.given.data),
                      side.given.count > 1 ? side.given.pitch_bytes : 0);
}

std::size_t checked_row_bytes(row_format format) {
  if (format.type > element_type::int64) refuse("format.type is no element_type");
  if (format.width >> 56 != 0) refuse("a row of ", format.width, " elements fits no address space");
  return format.width * size_of(format.type);
}

/// A call that has been checked and planned. Nothing is queued before `run`.
class addition {
 public:
  addition(const rows& dst, const rows& src, row_format format, const stream_scope& stream,
           const add_options& options)
      : stream_{stream},
        device_{stream.device()},
        row_bytes_{checked_row_bytes(format)},
        dst_{dst, row_bytes_, side::dst, stream},
        src_{src, row_bytes_, side::src, stream} {
    check_pairing(dst_, src_, row_bytes_);
    const bool has_work = dst_.selected() > 0 && row_bytes_ > 0;
    if (has_work) check_memory();
    const bool staged =
        has_work && src.count > 0 &&
        (!src_.memory.reachable_from(device_) || alignment_of(src_) < size_of(format.type));
    shape_ = {.format = format,
              .count = dst_.selected(),
              .dst_rows = dst.count,
              .src_rows = src.count,
              .dst_alignment = alignment_of(dst_),
              .src_alignment = staged ? alignment_of(row_bytes_, 0) : alignment_of(src_),
              .dst_on_host = dst_.memory.kind == memory_kind::pinned,
              .src_on_host = src_.memory.kind == memory_kind::pinned && !staged,
              .deterministic = options.deterministic,
              .device_index = dst_.device_index.has_value(),
              .numbers = dst_.numbers};
    plan_ = plan_add(shape_, {traits_of(device_).compute_major,
                              static_cast<add_route>(configured(setting::add_route)),
                              configured(setting::use_bulk_reduce) != 0});
    plan_.staged = staged;
  }

  [[nodiscard]] const add_plan& plan() const noexcept { return plan_; }

  transfer run(add_options& options) {
    if (plan_.route == add_route::none) return call{stream_, {std::move(options.held)}}.commit();
    require_kernels(load_kernels(stream_, kernel_set::add));
    const trace_range range{"streamcopy.add_rows", shape_.count * row_bytes_};
    std::optional<grouping> groups;
    const buffer scratch = allocate_scratch(groups);
    const copy_options fetching{read_mode::automatic, options.held, options.after,
                                options.wait_producer};
    const buffer staged = plan_.staged ? stage_source(fetching) : buffer{};
    const buffer dst_index = fetch_index(dst_, fetching);
    const buffer src_index = fetch_index(src_, fetching);

    std::shared_ptr<std::uint64_t> flag;
    const bool unchecked = dst_.device_index || src_.device_index;
    if (unchecked && options.on_bad_index == bad_index_policy::report) flag = new_index_flag();
    const std::array uses{buffer_use{dst_.given.within.state, access::write},
                          buffer_use{src_.given.within.state, access::read}, dst_.index_use(),
                          src_.index_use(), buffer_use{scratch.id().state, access::write}};
    call current{stream_,
                 {std::move(options.held), options.after, uses,
                  options.wait_producer ? follow::everything : follow::allocation}};
    if (flag) current.guarded().attach(flag);
    execute_add(plan_, shape_,
                {for_kernel(dst_), for_kernel(src_), shape_.count, address_of(flag.get())},
                groups ? &*groups : nullptr, address_of(scratch.data()), stream_);
    transfer done = current.commit();
    if (flag) transfer_access::watch_for(done, report_bad_index(std::move(flag)));
    return done;
  }

 private:
  void check_memory() const {
    if (dst_.given.count == 0) return;  // Every index is then out of range.
    if (dst_.memory.kind == memory_kind::device && dst_.memory.device != device_) {
      refuse("dst is on device ", dst_.memory.device, " but the stream on device ", device_,
             "; pass a stream of dst's device");
    }
    if (!dst_.memory.reachable_from(device_)) {
      refuse("dst is in pageable memory, which the GPU cannot add to; put it on the device, or in ",
             "pinned memory");
    }
    const spaced_runs written{dst_.given.data, dst_.given.count, dst_.given.pitch_bytes,
                              row_bytes_};
    const auto refuse_shared = [&](const spaced_runs& read, const char* name) {
      if (share_a_byte(written, read)) refuse(name, " overlaps dst; pass a copy of it");
    };
    refuse_shared({src_.given.data, src_.given.count, src_.given.pitch_bytes, row_bytes_}, "src");
    for (const auto& [side, name] : {std::pair{&dst_, "dst_index"}, {&src_, "src_index"}}) {
      if (const auto& index = side->given.index; index && side->device_index) {
        refuse_shared({index->data, index->count, index->stride_bytes, index->item_bytes}, name);
      }
    }
  }

  [[nodiscard]] buffer allocate(std::size_t nbytes) const {
    return buffer_state::allocate(stream_, nbytes, nullptr);
  }

  /// Without the memory, a call that is free to choose takes atomics, which need none.
  buffer allocate_scratch(std::optional<grouping>& groups) {
    if (plan_.route != add_route::grouped && !plan_.groups_if_hot) return {};
    const std::size_t nbytes = groups.emplace(shape_).scratch_bytes;
    if (buffer at_once = buffer_state::try_allocate(stream_, nbytes); at_once.size() > 0)
      return at_once;
    add_plan without =
        plan_add(shape_, {traits_of(device_).compute_major, add_route::vector_atomics});
    if (without.route == add_route::grouped) return allocate(nbytes);
    without.staged = plan_.staged;
    plan_ = without;
    groups.reset();
    return {};
  }

  /// Brings to the device a source that the kernels cannot read, and puts it in the source's place.
  buffer stage_source(const copy_options& how) {
    const bool gathers =
        !src_.numbers.empty() && shape_.count < src_.given.count && !stream_.capturing();
    const std::size_t count = gathers ? shape_.count : src_.given.count;
    buffer staged = allocate(count * row_bytes_);
    rows target{staged.data(), count,      static_cast<std::ptrdiff_t>(row_bytes_), {},
                true,          staged.id()};
    if (gathers) {
      rows selected = src_.given;
      selected.index = {src_.numbers.data(), count};
      copy_rows(target, selected, row_bytes_, stream_.ref(),
                {.held = how.held, .after = how.after, .wait_producer = how.wait_producer});
      src_.numbers.clear();
    } else {
      copy(staged, src_.whole(row_bytes_), stream_.ref(), how);
      target.index = src_.given.index;
    }
    src_.given = target;
    src_.memory = own_device_memory(device_);
    return staged;
  }

  /// The same for an index.
  buffer fetch_index(row_operand& side, copy_options how) {
    auto& index = side.given.index;
    if (!index || (side.device_index && side.device_index->reachable_from(device_))) return {};
    view source = side.index_view();
    if (!side.device_index) {
      source = {side.numbers.data(), side.numbers.size() * sizeof(std::uint64_t)};
      how = {read_mode::now};
      index->item_bytes = sizeof(std::uint64_t);
    }
    buffer fetched = allocate(source.nbytes());
    copy(fetched, source, stream_.ref(), std::move(how));
    index->data = fetched.data();
    index->stride_bytes = index->item_bytes;
    index->within = fetched.id();
    return fetched;
  }

  static kernels::row_side for_kernel(const row_operand& side) {
    return kernel_side(side.given, side.memory);
  }

  const stream_scope& stream_;
  int device_;
  std::size_t row_bytes_;
  row_operand dst_;
  row_operand src_;
  add_shape shape_;
  add_plan plan_;
};

}  // namespace

transfer add_rows(const rows& dst, const rows& src, row_format format, stream_ref stream,
                  add_options options) {
  const stream_scope scope{stream, implied_device(stream, dst.data, src.data)};
  return addition{dst, src, format, scope, options}.run(options);
}

add_plan explain_add(const rows& dst, const rows& src, row_format format, stream_ref stream,
                     const add_options& options) {
  const stream_scope scope{stream, implied_device(stream, dst.data, src.data)};
  const add_plan chosen = addition{dst, src, format, scope, options}.plan();
  if (chosen.route != add_route::none) require_kernels(look_at_kernels(scope, kernel_set::add));
  return chosen;
}

}  // namespace streamcopy
