#include "api/batch.hpp"
#include "driver/copies.hpp"
#include "driver/pointers.hpp"
#include "driver/streams.hpp"
#include "layout/overlap.hpp"
#include "memory/host_memory.hpp"
#include "plan/views.hpp"

#include <streamcopy/memcpy.hpp>

namespace streamcopy {
namespace detail {
namespace {

memory_facts locate(const view& operand, byte_range range, side which, stream_call& call) {
  if (operand.allocated_on) return own_device_memory(*operand.allocated_on);
  if (!operand.on_device && is_own_pinned(range.begin, range.nbytes)) return own_pinned_memory;
  return inspect({call.registered, which == side::dst}, operand.data != nullptr ? range.begin : 0,
                 range.nbytes, {which == side::dst ? "dst" : "src"}, operand.on_device);
}

void plan_cast(plan& out, const view& dst, const view& src, stream_call& call,
               const call_facts& facts) {
  const cast_job job = locate_cast(out, dst, src, {}, call, facts);
  if (job.bytes_of(side::dst).bounds(side::dst).meets(job.bytes_of(side::src).bounds(side::src))) {
    refuse("dst and src share a range of memory; convert into other memory");
  }
  plan_casts(out, {&job, 1}, facts);
}

transfer copy_view(const view& dst, const view& src, stream_call& call, copy_options& options,
                   access writes) {
  call_terms terms = terms_from(options);
  return plan_and_run(call,
                      dst.dimensions.empty() && src.dimensions.empty() && !converts(dst, src)
                          ? gather_facts(call, options.read)
                          : gather_facts(call, options.read, kernel_use::automatic),
                      terms, "streamcopy.copy", [&](plan& out, const call_facts& facts) {
                        plan_copy(out, dst, src, call, facts, writes);
                      });
}

}  // namespace

void plan_copy(plan& out, const view& dst, const view& src, stream_call& call,
               const call_facts& facts, access writes) {
  if (converts(dst, src) && src.nbytes() > 0) {
    plan_cast(out, dst, src, call, facts);
    return;
  }
  out.nbytes = src.nbytes();
  if (dst.nbytes() != out.nbytes) {
    refuse("src has ", out.nbytes, " bytes but dst has ", dst.nbytes(), "; slice one to match");
  }
  out.uses.add(dst.within.state, writes);
  out.uses.add(src.within.state, access::read);
  if (out.nbytes == 0) return;
  refuse_read_only(dst, {"dst"});
  located_view job{pair_up(dst, src)};
  job.dst = locate(dst, job.what.bounds(side::dst), side::dst, call);
  job.src = locate(src, job.what.bounds(side::src), side::src, call);
  refuse_repeated_destination(job.what, {"dst"});
  refuse_overlap(job.what);
  report_read(src.was_read, job.dst, job.src, facts.read, facts.stream.capturing);
  plan_view(out, job, facts);
}

}  // namespace detail

using namespace detail;

transfer copy(const destination& dst, const view& src, stream_ref stream, copy_options options) {
  stream_call call{stream, implied_device(stream, dst.data, src.data)};
  return copy_view(dst, src, call, options, access::write);
}

explanation explain(const destination& dst, const view& src, stream_ref stream, read_mode read) {
  stream_call call{stream, implied_device(stream, dst.data, src.data)};
  detail::plan made;
  plan_copy(made, dst, src, call, gather_facts(call, read, kernel_use::automatic));
  return made.summary;
}

upload to_device(const view& src, stream_ref stream, upload_options options) {
  stream_call call{stream, options.memory.device};
  upload made{allocate_buffer(call, src.nbytes(), options.memory.resource)};
  view target = made.result;
  target.on_device = target.allocated_on.has_value();
  made.done = copy_view(target, src, call, options.copy, access::fill);
  return made;
}

bool detail::wait_if_staging_gains(void* dst, const void* src, std::size_t nbytes,
                                   stream_ref stream) {
  constexpr std::size_t least_blocking_bytes = 4 * mib;  // The driver may queue a smaller upload.
  const bool up = look_up(address_of(src)).kind == memory_kind::pageable;
  if (!up && look_up(address_of(dst)).kind != memory_kind::pageable) return false;
  stream_call call{stream};
  const memory_facts gpu = look_up(address_of(up ? dst : src));
  if (call.capturing() || gpu.kind != memory_kind::device || gpu.device != call.device()) {
    return false;
  }
  if (is_idle(call.handle())) return true;
  if (up && nbytes < least_blocking_bytes) return false;
  call.drain();
  return true;
}

void detail::checked_memcpy_async(void* dst, const void* src, std::size_t count,
                                  stream_ref stream) {
  if (count == 0) return;
  if (dst == nullptr || src == nullptr) {
    refuse(dst == nullptr ? "dst" : "src", " is a null address with ", count,
           " bytes; pass real memory");
  }
  if (byte_range{address_of(dst), count}.meets({address_of(src), count})) {
    refuse("dst and src overlap within their ", count, " bytes; copy through a temporary");
  }
  const context_scope current{context_of(stream)};
  const stream_facts facts{stream.is_legacy(), query_capture(stream.get())};
  if (driver().device_count > 1 && !facts.capturing) {
    const auto to = device_of_address(dst);
    const auto from = to ? device_of_address(src) : std::nullopt;
    if (to && from && to != from) {
      submit_to_peer({dst, src, count}, *to, *from, stream.get());
      return;
    }
  }
  submit({dst, src, count}, choose_route(count, facts, current_policy()),
         {stream.get(), any_registration_boundaries()});
}

status memcpy_async(void* dst, const void* src, std::size_t count, stream_ref stream) noexcept {
  constexpr int invalid_value = 1;
  constexpr int no_memory = 2;
  try {
    checked_memcpy_async(dst, src, count, stream);
    return {};
  } catch (const cuda_error& error) {
    return {error.code()};
  } catch (const std::bad_alloc&) {
    return {no_memory};
  } catch (...) {
    return {invalid_value};
  }
}

}  // namespace streamcopy
