#include "driver/copies.hpp"
#include "driver/pins.hpp"
#include "driver/pointers.hpp"
#include "layout/overlap.hpp"
#include "memory/host_memory.hpp"
#include "ops/engine.hpp"
#include "ops/execute.hpp"

#include <streamcopy/error.hpp>
#include <streamcopy/memcpy.hpp>

#include <array>

namespace streamcopy {

using namespace detail;

namespace {

constexpr std::size_t most_calls = 16384;

/// Nothing if there is nothing to copy.
std::optional<located_view> locate(const view& dst, const view& src, const stream_scope& stream) {
  const std::size_t nbytes = src.nbytes();
  if (dst.nbytes() != nbytes) {
    refuse("src has ", nbytes, " bytes but dst has ", dst.nbytes(), "; slice one to match");
  }
  if (nbytes == 0) return {};
  refuse_read_only(dst, {"dst"});
  located_view job{pair_up(dst, src)};
  const auto examine = [&](side which, const view& operand, const char* name) {
    if (operand.allocated_on) return own_device_memory(*operand.allocated_on);
    const auto range = job.what.bounds(which);
    if (!operand.on_device && !any_seams() && is_own_pinned(range.begin, range.nbytes)) {
      return own_pinned_memory;
    }
    return inspect({stream, which == side::dst}, operand.data != nullptr ? range.begin : 0,
                   range.nbytes, {name}, operand.on_device);
  };
  job.dst = examine(side::dst, dst, "dst");
  job.src = examine(side::src, src, "src");
  refuse_repeated_destination(job.what, {"dst"});
  refuse_overlap(job.what);
  return job;
}

transfer copy_views(const view& dst, const view& src, const stream_scope& stream,
                    copy_options& options, buffer_state* fills) {
  auto job = locate(dst, src, stream);
  if (job) report_read(src.was_read, job->dst, job->src, options.read, stream.capturing());
  const std::array uses{buffer_use{fills != nullptr ? nullptr : dst.within.state, access::write},
                        buffer_use{src.within.state, access::read}};
  call_terms terms{std::move(options.held), options.after, uses,
                   options.wait_producer ? follow::everything : follow::allocation, fills};
  if (job && job->what.contiguous()) {
    const call_facts facts = gather_facts(stream);
    return run(plan_view(*std::move(job), options.read, kernel_use::automatic, most_calls, facts),
               facts, stream, std::move(terms));
  }
  const call_facts facts = gather_facts(stream, kernel_use::automatic);
  request asked{{.read = options.read, .most_calls_a_view = most_calls}, facts};
  if (job) asked.add(*std::move(job));
  return run(asked, facts, stream, std::move(terms), "streamcopy.copy");
}

}  // namespace

transfer copy(const destination& dst, const view& src, stream_ref stream, copy_options options) {
  const stream_scope scope{stream, implied_device(stream, dst.data, src.data)};
  return copy_views(dst, src, scope, options, nullptr);
}

plan explain(const destination& dst, const view& src, stream_ref stream, read_mode read) {
  const stream_scope scope{stream, implied_device(stream, dst.data, src.data)};
  const call_facts facts = gather_facts(scope, kernel_use::automatic);
  request asked{{.read = read, .most_calls_a_view = most_calls}, facts};
  if (auto job = locate(dst, src, scope)) asked.add(*std::move(job));
  return plan_request(asked, facts).summary;
}

upload to_device(const view& src, stream_ref stream, upload_options options) {
  const stream_scope scope{stream, options.memory.device};
  upload made{buffer_state::allocate(scope, src.nbytes(), options.memory.resource)};
  view target = made.result;
  target.on_device = target.allocated_on.has_value();
  made.done = copy_views(target, src, scope, options.copy, target.within.state);
  return made;
}

void checked_memcpy_async(void* dst, const void* src, std::size_t count, stream_ref stream) {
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
  submit({dst, src, count}, choose_route(count, facts, current_policy()), stream.get());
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
