#include "pieces/routes.hpp"

#include "pieces/kernel.hpp"
#include "routing/submit.hpp"
#include "staging/pool.hpp"
#include "support/config.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace streamcopy::detail {
namespace {

struct request {
  const direct_batch& batch;
  kernel_use wish;
  const stream_scope& stream;
};

struct piece_route {
  api name;
  /// Null if the route applies, else why not.
  const char* (*declines)(const request&);
  void (*queue)(guard&, const direct_batch&);
};

/// A copy engine hides its cost a piece behind larger pieces' time on the link, so the kernel needs
/// this many times more of them to win.
constexpr std::size_t handicap(std::size_t mean_bytes) noexcept {
  return std::clamp<std::size_t>(mean_bytes / (16 * kib), 1, 16);
}

const char* kernel_declines(const request& asked) {
  const auto& batch = asked.batch;
  if (asked.wish == kernel_use::never) return "the kernel is switched off";
  if (!batch.reachable()) return "the kernel cannot reach all of the memory";
  if (asked.wish == kernel_use::always) return why_no_kernel(asked.stream, load_when::needed);
  auto limits = std::pair{setting::device_kernel_min_pieces, setting::device_kernel_max_size};
  if (batch.to_host())
    limits = {setting::download_kernel_min_pieces, setting::download_kernel_max_size};
  if (batch.from_host())
    limits = {setting::upload_kernel_min_pieces, setting::upload_kernel_max_size};
  const std::size_t count = batch.pieces().size();
  const std::size_t mean_bytes = batch.total_bytes() / count;
  const std::size_t most_bytes = configured(limits.second);
  if (mean_bytes > most_bytes) return "the pieces are large enough for the copy engines";
  const bool host_traffic = batch.from_host() || batch.to_host();
  if (count / (host_traffic ? handicap(mean_bytes) : 1) < configured(limits.first)) {
    return "there are too few pieces for the kernel to pay";
  }
  return why_no_kernel(asked.stream, load_when::idle);
}

void queue_loop(guard& call, const direct_batch& batch) {
  for (const auto& each : batch.pieces()) submit(each.what, route::plain, call.stream().handle());
}

void queue_batch_call(guard& call, const direct_batch& batch) {
  std::vector<piece> pieces(batch.pieces().size());
  std::ranges::transform(batch.pieces(), pieces.begin(), &located_piece::what);
  submit_batch(pieces, call.stream());
}

void launch_table(guard& call, kernels::job* jobs, std::size_t count, const staging_block& table,
                  bool host_traffic) {
  if (!table.pinned) {  // No staging memory was to be had, and the kernel cannot read this block.
    for (const auto& each : std::span{jobs, count}) {
      submit({reinterpret_cast<void*>(each.dst), reinterpret_cast<void*>(each.src), each.nbytes},
             call.stream());
    }
    return;
  }
  call.attach(table.data);
  kernels::pieces_arguments arguments{address_of(jobs), count};
  launch(kernel_name::pieces, &arguments, count * kernels::warp_size, host_traffic, call.stream());
}

void launch_few(const direct_batch& batch, const stream_scope& stream) {
  kernels::few_pieces_arguments arguments{};
  std::size_t segments = 0;
  for (const auto& [what, dst, src] : batch.pieces()) {
    arguments.pieces[arguments.count++] = {address_of(what.dst) + dst->device_offset,
                                           address_of(what.src) + src->device_offset, what.nbytes};
    segments += divide_up(what.nbytes, kernels::few_pieces_arguments::segment_bytes);
  }
  launch(kernel_name::few_pieces, &arguments, segments * kernels::warp_size,
         batch.from_host() || batch.to_host(), stream);
}

void queue_kernel(guard& call, const direct_batch& batch) {
  if (batch.pieces().size() <= kernels::few_pieces_arguments::most) {
    launch_few(batch, call.stream());
    return;
  }
  const std::size_t segment = segment_bytes(batch.total_bytes());
  std::size_t jobs_left = 0;
  for (const auto& each : batch.pieces()) {
    jobs_left += each.what.nbytes <= segment ? 1 : divide_up(each.what.nbytes, segment);
  }
  auto next = batch.pieces().begin();
  for (std::size_t offset = 0; jobs_left > 0;) {
    const std::size_t count = std::min(jobs_left, mib / sizeof(kernels::job));
    const staging_block table = acquire_staging(call, count * sizeof(kernels::job));
    auto* jobs = reinterpret_cast<kernels::job*>(table.data.get());
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t nbytes = std::min(segment, next->what.nbytes - offset);
      jobs[i] = {
          address_of(next->what.dst) + offset + (table.pinned ? next->dst->device_offset : 0),
          address_of(next->what.src) + offset + (table.pinned ? next->src->device_offset : 0),
          nbytes};
      offset += nbytes;
      if (offset == next->what.nbytes) {
        offset = 0;
        ++next;
      }
    }
    launch_table(call, jobs, count, table, batch.from_host() || batch.to_host());
    jobs_left -= count;
  }
}

const char* batch_call_declines(const request& asked) {
  const plan rule = plan_contiguous(1, asked.stream.facts());
  return rule.api == api::memcpy_batch_async ? nullptr : rule.reason;
}

// The first that applies wins.
constexpr std::array routes{
    piece_route{api::kernel, kernel_declines, queue_kernel},
    piece_route{api::memcpy_batch_async, batch_call_declines, queue_batch_call},
    piece_route{api::memcpy_async, [](const request&) -> const char* { return nullptr; },
                queue_loop},
};

/// The route, and why the one before it declined.
std::pair<const piece_route&, const char*> choose(const request& asked) {
  const char* reason = asked.wish == kernel_use::always ? "the kernel was asked for"
                                                        : "one launch moves many small pieces";
  for (const auto& each : routes) {
    const char* refusal = each.declines(asked);
    if (refusal == nullptr) return {each, reason};
    reason = refusal;
  }
  return {routes.back(), reason};
}

}  // namespace

plan plan_direct(const direct_batch& batch, kernel_use wish, const stream_scope& stream) {
  const auto [chosen, reason] = choose({batch, wish, stream});
  const plan first = plan_contiguous(batch.pieces().front().what.nbytes, stream.facts());
  return {.api = chosen.name,
          .prefer_overlap = chosen.name == api::memcpy_batch_async && first.prefer_overlap,
          .reason = reason};
}

void queue_direct(guard& call, const direct_batch& batch, kernel_use wish) {
  if (!batch.pieces().empty()) choose({batch, wish, call.stream()}).first.queue(call, batch);
}

void require_kernel(const stream_scope& stream) {
  if (const char* refusal = why_no_kernel(stream, load_when::needed)) {
    fail(CUDA_ERROR_NOT_SUPPORTED, cu().ModuleLoadData.name, refusal);
  }
}

}  // namespace streamcopy::detail
