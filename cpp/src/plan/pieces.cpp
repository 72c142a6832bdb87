#include "plan/pieces.hpp"

#include "support/waiting.hpp"

namespace streamcopy::detail {
namespace {

/// A copy engine hides its cost a piece behind larger pieces' time on the link, so the kernel needs
/// this many times more of them to win.
constexpr std::size_t handicap(std::size_t mean_bytes) noexcept {
  return std::clamp<std::size_t>(mean_bytes / (16 * kib), 1, 16);
}

/// Null if the kernel applies, else why not.
const char* kernel_declines(const batch_shape& batch, const call_facts& facts) {
  if (facts.kernel == kernel_use::never) return "the kernel is switched off";
  if (!batch.reachable) return "the kernel cannot reach all of the memory";
  if (facts.kernel == kernel_use::always) return facts.kernels.why_not(load_when::needed);
  const kernel_limits& limits = facts.limits(batch.kind());
  const std::size_t mean_bytes = batch.total_bytes / batch.count;
  if (mean_bytes > limits.most_mean_bytes) {
    return "the pieces are large enough for the copy engines";
  }
  if (batch.count / (batch.kind() != traffic::device ? handicap(mean_bytes) : 1) <
      limits.least_pieces) {
    return "there are too few pieces for the kernel to pay";
  }
  return facts.kernels.why_not(load_when::idle);
}

piece part_of(const piece& whole, std::size_t offset, std::size_t most_bytes) noexcept {
  return {at_offset(address_of(whole.dst) + offset), at_offset(address_of(whole.src) + offset),
          std::min(most_bytes, whole.nbytes - offset)};
}

void plan_few(plan& out, std::span<const piece> pieces, const memory_facts& dst,
              const memory_facts& src, traffic kind, const call_facts& facts) {
  kernels::few_pieces_arguments few{};
  std::size_t segments = 0;
  for (const piece& each : pieces) {
    few.pieces[few.count++] = {address_of(each.dst) + dst.device_offset,
                               address_of(each.src) + src.device_offset, each.nbytes};
    segments += divide_up(each.nbytes, kernels::few_pieces_arguments::segment_bytes);
  }
  const auto mark = out.launch(few, facts.blocks_for(segments * kernels::warp_size, kind));
  for (const kernels::job& each : std::span{few.pieces, few.count}) {
    mark(each.dst, dst.in);
    mark(each.src, src.in);
  }
}

}  // namespace

explanation choose_piece_route(const batch_shape& batch, const call_facts& facts) {
  const char* refusal = kernel_declines(batch, facts);
  if (refusal == nullptr) {
    return {.api = api::kernel,
            .reason = facts.kernel == kernel_use::always ? "the kernel was asked for"
                                                         : "one launch moves many small pieces"};
  }
  explanation by_rule = facts.explain_rule(batch.first_bytes);
  if (by_rule.api == api::memcpy_batch_async) by_rule.reason = refusal;
  return by_rule;
}

void direct_batch::change_memory(const memory_facts* dst, const memory_facts* src) {
  shape_.add_memory(*dst, *src, device_);
  one_dst_allocation_ = one_dst_allocation_ && (dst_ == nullptr || dst_ == dst);
  one_src_allocation_ = one_src_allocation_ && (src_ == nullptr || src_ == src);
  dst_ = dst;
  src_ = src;
  if (!offsets_.empty() || (dst->device_offset | src->device_offset) != 0) {
    offsets_.push_back({pieces_.size(), dst->device_offset, src->device_offset});
  }
}

std::size_t direct_batch::add_alike(std::span<const piece> stretch) {
  if (pieces_.empty()) return 0;
  const piece last = pieces_.back();
  const std::uintptr_t dst_begin = dst_->begin;
  const std::uintptr_t src_begin = src_->begin;
  std::size_t dst_end = address_of(last.dst) - dst_begin + last.nbytes;
  std::size_t src_end = address_of(last.src) - src_begin + last.nbytes;
  const std::size_t dst_bytes = dst_->end - dst_begin;
  const std::size_t src_bytes = src_->end - src_begin;
  std::size_t total = 0;
  std::size_t longest = 0;
  std::uintptr_t skew = 0;
  for (const auto& [to, from, nbytes] : stretch) {
    const std::size_t dst_at = address_of(to) - dst_begin;
    const std::size_t src_at = address_of(from) - src_begin;
    if (dst_at == dst_end && src_at == src_end) return 0;
    dst_end = dst_at + nbytes;
    src_end = src_at + nbytes;
    if (dst_end <= dst_at || src_end <= src_at || dst_end > dst_bytes || src_end > src_bytes) {
      return 0;
    }
    total += nbytes;
    longest = std::max(longest, nbytes);
    skew |= address_of(to) ^ address_of(from);
  }
  pieces_.insert(pieces_.end(), stretch.begin(), stretch.end());
  shape_.total_bytes += total;
  longest_bytes_ = std::max(longest_bytes_, longest);
  skew_ |= skew;
  return total;
}

void direct_batch::move_into(plan& out, const call_facts& facts) && {
  if (pieces_.empty()) return;
  shape_.count = pieces_.size();
  shape_.first_bytes = pieces_.front().nbytes;
  explanation chosen = choose_piece_route(shape_, facts);
  const slots in{dst_->in, src_->in};
  if (chosen.api != api::kernel && pieces_.size() == 1) {
    out.steps.push_back(copy_step{pieces_.front(), in});
  } else if (chosen.api != api::kernel) {
    out.steps.push_back(batch_step{out.keep(std::move(pieces_)), in});
  } else if (const auto range = dense_host_range(facts)) {
    chosen.reason = "a kernel rearranges the pieces on the device, and one range crosses the link";
    plan_windows(out, *range, facts);
  } else {
    for (std::size_t end = pieces_.size(); !offsets_.empty(); offsets_.pop_back()) {
      const auto [first, dst, src] = offsets_.back();
      for (piece& each : std::span{pieces_}.subspan(first, std::exchange(end, first) - first)) {
        each = {at_offset(address_of(each.dst) + dst), at_offset(address_of(each.src) + src),
                each.nbytes};
      }
    }
    plan_kernel(out, std::move(pieces_), {.in = in.dst}, {.in = in.src}, shape_.kind(), facts);
  }
  out.describe(chosen);
}

/// The host range, if pieces that take the kernel had better cross the link as that one range.
std::optional<byte_range> direct_batch::dense_host_range(const call_facts& facts) const {
  const bool up = shape_.from_host;
  // A graph would keep the scratch memory for good.
  if (up == shape_.to_host || shape_.total_bytes < 4 * mib || !facts.has_scratch ||
      facts.stream.capturing || !(up ? one_src_allocation_ : one_dst_allocation_) ||
      (up ? src_ : dst_)->in != slot::none) {
    return {};
  }
  std::uintptr_t begin = UINTPTR_MAX;
  std::uintptr_t end = 0;
  for (const piece& each : pieces_) {
    begin = std::min(begin, address_of(up ? each.src : each.dst));
    end = std::max(end, address_of(up ? each.src : each.dst) + each.nbytes);
  }
  // A download may write no gap, and an upload should read few.
  const bool dense = up ? end - begin <= shape_.total_bytes + (shape_.total_bytes / 16)
                        : end - begin == shape_.total_bytes;
  return dense ? std::optional{byte_range{begin, end - begin}} : std::nullopt;
}

void direct_batch::plan_windows(plan& out, byte_range range, const call_facts& facts) {
  const bool up = shape_.from_host;
  std::vector<std::vector<piece>> windows(divide_up(range.nbytes, window_bytes));
  if (windows.size() == 1) windows.front().swap(pieces_);
  for (auto& each : windows) reserve_table(each, pieces_.size() / windows.size());
  long_loop loop;
  for (const piece& whole : pieces_) {
    loop.step();
    const std::size_t first = address_of(up ? whole.src : whole.dst) - range.begin;
    for (std::size_t done = 0; done < whole.nbytes;) {
      const piece part = part_of(whole, done, window_bytes - ((first + done) % window_bytes));
      windows[(first + done) / window_bytes].push_back(part);
      done += part.nbytes;
    }
  }
  for (std::size_t i = 0, at = 0; i < windows.size(); ++i, at += window_bytes) {
    if (windows[i].empty()) continue;
    out.through_scratch(up ? side::src : side::dst, slot::none,
                        {range.begin + at, std::min(window_bytes, range.nbytes - at)}, facts.device,
                        [&](const memory_facts& image) {
                          plan_kernel(out, std::move(windows[i]), up ? *dst_ : image,
                                      up ? image : *src_, traffic::device, facts);
                        });
  }
}

/// The kernel adds each side's `device_offset` and slot to the pieces' addresses.
void direct_batch::plan_kernel(plan& out, std::vector<piece> pieces, const memory_facts& dst,
                               const memory_facts& src, traffic kind,
                               const call_facts& facts) const {
  static_assert(sizeof(piece) == sizeof(kernels::job));
  if (pieces.size() <= kernels::few_pieces_arguments::most) {
    plan_few(out, pieces, dst, src, kind, facts);
    return;
  }
  const std::size_t mean_bytes = shape_.total_bytes / shape_.count;
  const std::size_t total_bytes = mean_bytes * pieces.size();
  if (const std::size_t segment = segment_bytes(total_bytes); longest_bytes_ > segment) {
    long_loop loop;
    for (const piece& whole : std::exchange(pieces, {})) {
      for (std::size_t at = 0; at < whole.nbytes; at += segment, loop.step()) {
        pieces.push_back(part_of(whole, at, segment));
      }
    }
  }
  const std::size_t most_jobs =
      std::min(mib / sizeof(piece),
               divide_up(most_bytes_a_launch(kind), divide_up(total_bytes, pieces.size())));
  for (std::span<const piece> left = out.keep(std::move(pieces)); !left.empty();) {
    const std::size_t count = std::min(left.size(), most_jobs);
    out.steps.push_back(load_step{slot::pieces, std::as_bytes(left.first(count))});
    const kernels::pieces_arguments table{0, count, dst.device_offset, src.device_offset};
    const auto mark = out.launch(
        table, facts.blocks_for(count * kernels::warp_size, kind, bytes_a_warp(mean_bytes, skew_)));
    mark(table.table, slot::pieces);
    mark(table.dst_offset, dst.in);
    mark(table.src_offset, src.in);
    left = left.subspan(count);
  }
}

}  // namespace streamcopy::detail
