#include "execute/run.hpp"

#include "driver/copies.hpp"
#include "layout/layout.hpp"
#include "memory/host_memory.hpp"
#include "plan/staging.hpp"
#include "staging/pipeline.hpp"
#include "support/trace.hpp"
#include "support/waiting.hpp"

#include <map>

namespace streamcopy::detail {
namespace {

class executor : immovable {
 public:
  executor(const plan& steps, stream_call& call)
      : plan_{steps}, call_{call}, target_{call.handle(), call.registered.crosses_boundaries} {}

  ~executor() {
    for (auto& [where, memory] : loaded_) call_.attach(std::move(memory));
  }

  void set(slot which, const void* address) noexcept { start_of(which) = address_of(address); }

  void run(std::size_t first, std::size_t end) {
    constexpr std::size_t steps_a_look = 8;
    for (std::size_t i = first, count = 1; i < end; ++i, ++count) {
      if (count % steps_a_look == 0) interrupt_();
      std::visit([&](const auto& each) { execute(each); }, plan_.steps[i]);
      if (const auto* staged = std::get_if<stage_step>(&plan_.steps[i])) {
        i = staged->chunks->back().end_step - 1;
      }
    }
  }

 private:
  std::uintptr_t& start_of(slot which) noexcept { return starts_[static_cast<std::size_t>(which)]; }

  piece resolved(const piece& what, slots in) noexcept {
    return {at_offset(start_of(in.dst) + address_of(what.dst)),
            at_offset(start_of(in.src) + address_of(what.src)), what.nbytes};
  }

  void submit_by_rule(const piece& what) {
    submit(what, choose_route(what.nbytes, call_.facts(), rules_), target_);
  }

  void execute(const copy_step& step) { submit_by_rule(resolved(step.what, step.in)); }

  void execute(const batch_step& step) {
    for (std::span left = step.pieces; !left.empty();) {
      std::span some = left.first(std::min(most_pieces_a_call, left.size()));
      left = left.subspan(some.size());
      inline_vector<piece, 64> moved;
      if (step.in.dst != slot::none || step.in.src != slot::none) {
        moved.append(some.begin(), some.end());
        for (piece& each : moved) each = resolved(each, step.in);
        some = moved;
      }
      if (choose_route(1, call_.facts(), rules_) == route::plain) {
        for (const piece& each : some) submit(each, route::plain, target_);
      } else {
        submit_batch(some, rules_.overlap_threshold, target_);
      }
      if (!left.empty()) interrupt_();
    }
  }

  void execute(const boxes_step& step) {
    const auto& [what, to, from] = *step.view;
    const boxes shape{what};
    const auto spacing = [&](std::ptrdiff_t slice_stride, std::ptrdiff_t pitch) {
      return box::spacing{static_cast<std::size_t>(pitch),
                          shape.slices.extent > 1 ? static_cast<std::size_t>(slice_stride / pitch)
                                                  : shape.rows.extent};
    };
    box next{{},
             shape.rows.extent,
             shape.slices.extent,
             spacing(shape.slices.dst_stride, shape.rows.dst_stride),
             spacing(shape.slices.src_stride, shape.rows.src_stride)};
    const bool to_peer = needs_peer_call(to, from, call_.capturing());
    for_each_point(
        what, shape.looped, [&, &view = *step.view](std::byte* dst, const std::byte* src) {
          interrupt_();
          next.first = resolved({dst, src, view.what.run_bytes}, {view.dst.in, view.src.in});
          if (next.rows * next.slices > 1) {
            to_peer ? submit_box_to_peer(next, view.dst.device, view.src.device, call_.handle())
                    : submit_box(next, view.dst, view.src, target_);
          } else {
            to_peer ? submit_to_peer(next.first, view.dst.device, view.src.device, call_.handle())
                    : submit_by_rule(next.first);
          }
        });
  }

  void execute(const launch_step& step) {
    std::array<kernels::u64, plan::most_argument_words> arguments;  // NOLINT(*-member-init)
    for (std::size_t i = 0, word = step.first_word; i < step.word_count; ++i, ++word) {
      arguments[i] = plan_.words[word] + start_of(plan_.word_slots[word]);
    }
    launch(step.kernel, arguments.data(), step.blocks, call_);
  }

  void execute(const load_step& step) {
    start_of(step.into) = step.resident;
    if (step.resident != 0) return;
    const auto before = std::ranges::find(loaded_, step.into, &std::pair<slot, block>::first);
    if (before != loaded_.end()) {
      call_.attach(std::move(before->second));
      if (step.into == slot::pieces) call_.record();  // So that later tables can have its memory.
    }
    const std::size_t nbytes = step.bytes.size();
    // An index is needed until the call ends, so waiting for staging memory could not help it.
    staging_block room = step.into <= slot::pieces ? acquire_staging(call_, nbytes)
                                                   : acquire_staging_at_once(call_, nbytes);
    std::memcpy(room.memory.data(), step.bytes.data(), nbytes);
    set(step.into, room.memory.data());
    (before != loaded_.end() ? before->second : loaded_.emplace_back(step.into, block{}).second) =
        std::move(room.memory);
    if (room.pinned) return;
    if (!relaxed_) relaxed_.emplace();  // The driver may wait, with pageable memory.
    if (step.into != slot::staging) through_device(step.into, nbytes, side::src);
  }

  void execute(const clear_step& step) {
    submit_zeros({at_offset(start_of(slot::scratch) + step.range.begin), step.range.nbytes},
                 call_.handle());
  }

  void execute(const stage_step& step) {
    const auto queue = [&](const staged_chunk& chunk, const staging_block& room) {
      set(slot::staging, room.memory.data());
      if (!room.pinned && !relaxed_) relaxed_.emplace();
      const bool detour = !room.pinned && chunk.by_kernel;
      if (detour) through_device(slot::staging, chunk.nbytes, step.staged);
      run(chunk.first_step, chunk.end_step);
      if (detour && step.staged == side::dst) {
        submit({room.memory.data(), at_offset(start_of(slot::staging)), chunk.nbytes}, route::plain,
               {call_.handle()});
      }
    };
    (step.staged == side::src ? run_upload : run_download)(call_, *step.chunks, step.nbytes, queue);
  }

  void execute(const wait_step&) { call_.drain(); }

  static void execute(const host_step& step) { copy_on_host(*step.work, step.nbytes); }

  /// No kernel can reach a pageable block, so device memory stands in for it in the slot. For a
  /// source, it gets the block's bytes.
  void through_device(slot which, std::size_t nbytes, side staged) {
    std::span<std::byte>& stand_in = stand_ins_[which];
    if (stand_in.size() < nbytes) {
      const auto made = allocate_on(call_, std::bit_ceil(nbytes));
      call_.hold_scratch(made);
      stand_in = {made->memory.data(), made->memory.size()};
    }
    if (staged == side::src) {
      submit({stand_in.data(), at_offset(start_of(which)), nbytes}, route::plain, {call_.handle()});
    }
    set(which, stand_in.data());
  }

  const plan& plan_;
  stream_call& call_;
  copy_target target_;
  policy rules_{current_policy()};
  std::array<std::uintptr_t, 8> starts_{};
  inline_vector<std::pair<slot, block>, 3> loaded_;
  std::map<slot, std::span<std::byte>> stand_ins_;
  interrupt_poll interrupt_;
  std::optional<relaxed_mode> relaxed_;
};

}  // namespace

std::shared_ptr<allocation> try_allocate_scratch(stream_call& call, std::size_t nbytes) {
  try {
    return allocate_on(call, nbytes, patience::none);
  } catch (const out_of_memory&) {
    return {};
  }
}

transfer run(const plan& steps, stream_call& call, call_terms& terms,
             const std::shared_ptr<allocation>& scratch, const char* name) {
  const trace_range range{name, steps.nbytes};
  std::shared_ptr<std::uint64_t> bad_index;
  if (steps.reports_bad_index) {
    bad_index = std::reinterpret_pointer_cast<std::uint64_t>(
        share(allocate_pinned_block(sizeof(std::uint64_t))));
    *bad_index = 0;
    call.hold(bad_index);
  }
  if (scratch) call.hold_scratch(scratch);
  transfer done = call.guard(terms, steps.uses, [&] {
    executor queue{steps, call};
    queue.set(slot::scratch, scratch ? scratch->memory.data() : nullptr);
    queue.set(slot::bad_index, bad_index.get());
    queue.run(0, steps.steps.size());
    return steps.ends_drained;
  });
  if (bad_index) transfer_access::watch_index(done, std::move(bad_index));
  return done;
}

}  // namespace streamcopy::detail
