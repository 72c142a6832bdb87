#include <streamcopy/add.hpp>

#include "api/row_operands.hpp"
#include "driver/devices.hpp"
#include "plan/add.hpp"
#include "plan/views.hpp"
#include "support/config.hpp"

namespace streamcopy {
namespace detail {
namespace {

std::size_t alignment_of(std::uintptr_t address, std::ptrdiff_t pitch_bytes) noexcept {
  return std::size_t{1} << std::countr_zero(address | static_cast<std::size_t>(pitch_bytes) | 16U);
}

std::size_t alignment_of(const rows& side) noexcept {
  return alignment_of(address_of(side.data), side.count > 1 ? side.pitch_bytes : 0);
}

std::size_t checked_row_bytes(row_format format) {
  if (format.type > element_type::int64) refuse("format.type is no element_type");
  if (format.width >> 56 != 0) refuse("a row of ", format.width, " elements fits no address space");
  return format.width * size_of(format.type);
}

/// Adds the steps that pack a view into scratch memory. Returns its offset there.
std::size_t bring_to_scratch(plan& out, const view& source, const memory_facts& memory,
                             const call_facts& facts) {
  const std::size_t offset = out.reserve(source.nbytes());
  located_view job{pair_up({at_offset(offset), source.nbytes()}, source),
                   scratch_memory(facts.device), memory};
  plan_view(out, job, facts);
  return offset;
}

/// An `add_rows` whose operands have been looked up and checked.
class addition {
 public:
  addition(const rows& dst, const rows& src, row_format format, stream_call& call,
           const add_options& options)
      : dst_{dst},
        src_{src},
        row_bytes_{checked_row_bytes(format)},
        operands_{dst, without_report(src), row_bytes_, {}, read_mode::automatic, call},
        to_{select_rows(dst.index, dst.count, side::dst, call)},
        from_{select_rows(src.index, src.count, side::src, call)},
        device_{call.device()},
        reports_{options.on_bad_index == bad_index_policy::report} {
    check_pairing(to_, from_);
    const bool has_work = to_.count > 0 && row_bytes_ > 0;
    if (has_work) check_memory();
    staged_ =
        has_work && src.count > 0 &&
        (!operands_.src_memory.reachable_from(device_) || alignment_of(src) < size_of(format.type));
    shape_ = {.format = format,
              .count = to_.count,
              .dst_rows = dst.count,
              .src_rows = src.count,
              .dst_alignment = alignment_of(dst),
              .src_alignment = staged_ ? alignment_of(row_bytes_, 0) : alignment_of(src),
              .dst_on_host = operands_.dst_memory.kind == memory_kind::pinned,
              .src_on_host = operands_.src_memory.kind == memory_kind::pinned && !staged_,
              .deterministic = options.deterministic,
              .device_index = to_.on_device.has_value(),
              .numbers = to_.numbers};
    chosen = choose_add_route(shape_, {traits_of(device_).compute_major,
                                       static_cast<add_route>(configured(setting::add_route)),
                                       configured(setting::use_bulk_reduce) != 0});
    chosen.staged = staged_;
  }

  /// Whether a copy kernel could serve any of its steps.
  [[nodiscard]] bool copies_views() const noexcept {
    return staged_ || !reachable(to_) || !reachable(from_);
  }

  void add_steps(plan& out, const call_facts& facts) const {
    if (chosen.route == add_route::none) return;
    kernel_rows dst = with_index(out, to_, facts);
    dst.side.data = address_of(dst_.data) + operands_.dst_memory.device_offset;
    dst.side.pitch_bytes = dst_.pitch_bytes;
    const kernel_rows src = source(out, facts);
    out.nbytes = shape_.count * row_bytes_;
    out.reports_bad_index = reports_ && (to_.on_device || from_.on_device);
    out.uses.refer_to(operands_.uses);
    // Without the memory, a call that is free to choose takes atomics, which need none.
    const add_facts atomics{traits_of(device_).compute_major, add_route::vector_atomics};
    plan_additions(out, facts.has_scratch ? chosen : choose_add_route(shape_, atomics), shape_, dst,
                   src, facts);
  }

  add_plan chosen;

 private:
  static rows without_report(rows side) noexcept {
    side.was_read = nullptr;
    return side;
  }

  [[nodiscard]] bool reachable(const row_selection& side) const noexcept {
    return !side.on_device || side.index_memory.reachable_from(device_);
  }

  void check_memory() const {
    const memory_facts& memory = operands_.dst_memory;
    if (dst_.count == 0) return;  // Every index is then out of range.
    if (memory.kind == memory_kind::device && memory.device != device_) {
      refuse("dst is on device ", memory.device, " but the stream on device ", device_,
             "; pass a stream of dst's device");
    }
    if (!memory.reachable_from(device_)) {
      refuse("dst is in pageable memory, which the GPU cannot add to; put it on the device, or in ",
             "pinned memory");
    }
    const spaced_runs written{dst_.data, dst_.count, dst_.pitch_bytes, row_bytes_};
    const auto refuse_shared = [&](const spaced_runs& read, const char* name) {
      if (share_a_byte(written, read)) refuse(name, " overlaps dst; pass a copy of it");
    };
    refuse_shared({src_.data, src_.count, src_.pitch_bytes, row_bytes_}, "src");
    for (const auto& [side, name] : {std::pair{&to_, "dst_index"}, {&from_, "src_index"}}) {
      if (const auto& index = side->on_device) {
        refuse_shared({index->data, index->count, index->stride_bytes, index->item_bytes}, name);
      }
    }
  }

  /// Brings to the device an index that the kernels cannot read.
  kernel_rows with_index(plan& out, const row_selection& side, call_facts facts) const {
    kernel_rows made = kernel_rows_of(side);
    if (side.on_device) out.uses.add(side.on_device->within.state, access::read);
    if (!side.numbers.empty()) {
      facts.read = read_mode::now;
      const view numbers{side.numbers.data(), side.numbers.size() * sizeof(std::uint64_t)};
      made.side.index = bring_to_scratch(out, numbers, pageable_memory, facts);
    } else if (side.on_device && !reachable(side)) {
      made.side.index = bring_to_scratch(out, view_of(*side.on_device), side.index_memory, facts);
    } else {
      return made;
    }
    made.index = slot::scratch;
    made.side.index_stride_bytes = made.side.index_bytes;
    return made;
  }

  /// The same for the source. If a host index selects few of its rows, only those are brought.
  kernel_rows source(plan& out, const call_facts& facts) const {
    const bool gathers =
        staged_ && !from_.numbers.empty() && from_.count < from_.rows && !facts.stream.capturing;
    const row_selection in_order{from_.count, from_.count};
    kernel_rows made = with_index(out, gathers ? in_order : from_, facts);
    const memory_facts scratch = scratch_memory(device_);
    const memory_facts& memory = operands_.src_memory;
    made.side.data = address_of(src_.data) + memory.device_offset;
    made.side.pitch_bytes = staged_ ? static_cast<kernels::i64>(row_bytes_) : src_.pitch_bytes;
    if (!staged_) return made;
    made.data = slot::scratch;
    report_read(src_.was_read, scratch, memory, facts.read, facts.stream.capturing);
    if (gathers) {
      made.side.data = out.reserve(from_.count * row_bytes_);
      const layer_pair ends{at_offset(made.side.data), static_cast<const std::byte*>(src_.data),
                            &scratch, &memory};
      row_geometry rows{
          {layer_group::of_runs(row_bytes_, made.side.pitch_bytes, src_.pitch_bytes, ends)},
          row_bytes_,
          true};
      rows.summarise(device_);
      plan_rows(out, rows, in_order, from_, facts);
    } else {
      view whole{src_.data, row_bytes_};
      whole.dimensions = {{src_.count, src_.pitch_bytes}};
      made.side.data = bring_to_scratch(out, whole, memory, facts);
    }
    return made;
  }

  const rows& dst_;
  const rows& src_;
  std::size_t row_bytes_;
  row_operands operands_;
  row_selection to_;
  row_selection from_;
  int device_;
  bool reports_;
  bool staged_{};
  add_shape shape_;
};

}  // namespace
}  // namespace detail

using namespace detail;

transfer add_rows(const rows& dst, const rows& src, row_format format, stream_ref stream,
                  add_options options) {
  stream_call call{stream, implied_device(stream, dst.data, src.data)};
  const addition asked{dst, src, format, call, options};
  if (asked.chosen.route != add_route::none) require_kernels(load_kernels(call, kernel_set::add));
  const kernel_use copying = asked.copies_views() ? kernel_use::automatic : kernel_use::never;
  call_terms terms = terms_from(options);
  return plan_and_run(
      call, gather_facts(call, read_mode::automatic, copying), terms, "streamcopy.add_rows",
      [&](detail::plan& out, const call_facts& facts) { asked.add_steps(out, facts); });
}

add_plan explain_add(const rows& dst, const rows& src, row_format format, stream_ref stream,
                     const add_options& options) {
  stream_call call{stream, implied_device(stream, dst.data, src.data)};
  const add_plan chosen = addition{dst, src, format, call, options}.chosen;
  if (chosen.route != add_route::none) require_kernels(look_at_kernels(call, kernel_set::add));
  return chosen;
}

}  // namespace streamcopy
