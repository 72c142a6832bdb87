#include "plan/pieces.hpp"

#include <array>

namespace streamcopy::detail {
namespace {

struct piece_route {
  api name;
  /// Null if the route applies, else why not.
  const char* (*declines)(const batch_shape&, kernel_use, const call_facts&);
};

/// A copy engine hides its cost a piece behind larger pieces' time on the link, so the kernel needs
/// this many times more of them to win.
constexpr std::size_t handicap(std::size_t mean_bytes) noexcept {
  return std::clamp<std::size_t>(mean_bytes / (16 * kib), 1, 16);
}

const char* kernel_declines(const batch_shape& batch, kernel_use wish, const call_facts& facts) {
  if (wish == kernel_use::never) return "the kernel is switched off";
  if (!batch.reachable) return "the kernel cannot reach all of the memory";
  if (wish == kernel_use::always) return facts.kernels.why_not(load_when::needed);
  kernel_limits limits = facts.on_device;
  if (batch.to_host) limits = facts.download;
  if (batch.from_host) limits = facts.upload;
  const std::size_t mean_bytes = batch.total_bytes / batch.count;
  if (mean_bytes > limits.most_mean_bytes) {
    return "the pieces are large enough for the copy engines";
  }
  if (batch.count / (batch.crosses_link() ? handicap(mean_bytes) : 1) < limits.least_pieces) {
    return "there are too few pieces for the kernel to pay";
  }
  return facts.kernels.why_not(load_when::idle);
}

const char* batch_call_declines(const batch_shape&, kernel_use, const call_facts& facts) {
  const plan rule = describe(facts.route_for(1), facts);
  return rule.api == api::memcpy_batch_async ? nullptr : rule.reason;
}

const char* never_declines(const batch_shape&, kernel_use, const call_facts&) { return nullptr; }

// The first that applies wins.
constexpr std::array routes{
    piece_route{api::kernel, kernel_declines},
    piece_route{api::memcpy_batch_async, batch_call_declines},
    piece_route{api::memcpy_async, never_declines},
};

}  // namespace

std::size_t direct_batch::add_alike(std::span<const piece> stretch) {
  if (pieces_.empty()) return 0;
  const auto [last, dst, src] = pieces_.back();
  const std::uintptr_t dst_begin = dst->begin;
  const std::uintptr_t src_begin = src->begin;
  std::size_t dst_end = address_of(last.dst) - dst_begin + last.nbytes;
  std::size_t src_end = address_of(last.src) - src_begin + last.nbytes;
  const std::size_t dst_bytes = dst->end - dst_begin;
  const std::size_t src_bytes = src->end - src_begin;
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
  pieces_.resize(pieces_.size() + stretch.size());
  auto added = pieces_.end() - std::ssize(stretch);
  for (const piece& each : stretch) {
    added->what = each;
    added->dst = dst;
    added++->src = src;
  }
  shape_.total_bytes += total;
  longest_bytes_ = std::max(longest_bytes_, longest);
  skew_ |= skew;
  return total;
}

plan plan_pieces(const batch_shape& batch, kernel_use wish, const call_facts& facts) {
  if (batch.count == 0) return describe(route::none, facts);
  plan found{.reason = wish == kernel_use::always ? "the kernel was asked for"
                                                  : "one launch moves many small pieces"};
  for (const auto& each : routes) {
    found.api = each.name;
    const char* refusal = each.declines(batch, wish, facts);
    if (refusal == nullptr) break;
    found.reason = refusal;  // Why the route before the chosen one declined.
  }
  found.prefer_overlap = found.api == api::memcpy_batch_async &&
                         facts.route_for(batch.first_bytes) == route::batch_overlap;
  return found;
}

std::optional<byte_range> range_to_bounce(const direct_batch& batch, const call_facts& facts) {
  const batch_shape shape = batch.shape();
  // A graph would keep the scratch memory for good.
  if (shape.from_host == shape.to_host || shape.total_bytes < 4 * mib || !facts.has_scratch ||
      facts.stream.capturing) {
    return {};
  }
  const bool up = shape.from_host;
  const memory_facts* host = up ? batch.pieces().front().src : batch.pieces().front().dst;
  std::uintptr_t begin = UINTPTR_MAX;
  std::uintptr_t end = 0;
  for (const auto& [what, dst, src] : batch.pieces()) {
    if ((up ? src : dst) != host) return {};
    begin = std::min(begin, address_of(up ? what.src : what.dst));
    end = std::max(end, address_of(up ? what.src : what.dst) + what.nbytes);
  }
  // A download may write no gap, and an upload should read few.
  const bool dense = up ? end - begin <= shape.total_bytes + (shape.total_bytes / 16)
                        : end - begin == shape.total_bytes;
  return dense ? std::optional{byte_range{begin, end - begin}} : std::nullopt;
}

}  // namespace streamcopy::detail
