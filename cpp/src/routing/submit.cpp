#include "routing/submit.hpp"

#include "support/config.hpp"
#include "support/message.hpp"

#include <streamcopy/error.hpp>
#include <streamcopy/memcpy.hpp>

#include <algorithm>
#include <array>
#include <vector>

namespace streamcopy {
namespace detail {
namespace {

constexpr std::size_t most_pieces_a_call = 8192;  // The driver can crash at about 52,000.

CUmemcpyAttributes attributes_for(route how) noexcept {
  CUmemcpyAttributes attributes{};
  // The other orders read the source too early or too late.
  attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  attributes.flags = how == route::batch_overlap ? CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE
                                                 : CU_MEMCPY_FLAG_DEFAULT;
  return attributes;
}

void call_batch(CUdeviceptr* dsts, CUdeviceptr* srcs, std::span<std::size_t> sizes,
                std::span<CUmemcpyAttributes> attributes, std::size_t* starts, CUstream stream) {
  const auto& api = cu();
  if (!api.info.has_batch) refuse("the batch call needs a CUDA 12.8 or later driver");
  std::size_t failed_at = 0;
  const CUresult code =
      api.batch_13000 != nullptr
          ? api.batch_13000(dsts, srcs, sizes.data(), sizes.size(), attributes.data(), starts,
                            attributes.size(), stream)
          : api.batch_12080(dsts, srcs, sizes.data(), sizes.size(), attributes.data(), starts,
                            attributes.size(), &failed_at, stream);
  if (code != CUDA_SUCCESS) fail(code, "cuMemcpyBatchAsync");
}

const char* why_plain(stream_facts stream) {
  if (!cu().info.has_batch) return "the driver has no batch call";
  if (!current_policy().use_batch) return "the batch call is switched off";
  return stream.legacy ? "the batch call refuses the legacy default stream"
                       : "a graph cannot record a batch call";
}

}  // namespace

policy current_policy() {
  return {cu().info.has_batch && configured(setting::use_batch) != 0,
          configured(setting::overlap_threshold)};
}

plan plan_contiguous(std::size_t nbytes, stream_facts stream) {
  switch (choose_route(nbytes, stream, current_policy())) {
    case route::plain: return {.api = api::memcpy_async, .reason = why_plain(stream)};
    case route::batch_overlap:
      return {.api = api::memcpy_batch_async,
              .prefer_overlap = true,
              .reason = "the size is at or below the overlap threshold"};
    case route::batch:
      return {.api = api::memcpy_batch_async, .reason = "the size is above the overlap threshold"};
    default: return {.reason = "there is nothing to copy"};
  }
}

void submit(const piece& what, route how, CUstream stream) {
  CUdeviceptr dst = address_of(what.dst);
  CUdeviceptr src = address_of(what.src);
  std::size_t nbytes = what.nbytes;
  if (how == route::plain) {
    cu().MemcpyAsync(dst, src, nbytes, stream);
  } else if (how != route::none) {
    auto attributes = attributes_for(how);
    std::size_t start = 0;
    call_batch(&dst, &src, {&nbytes, 1}, {&attributes, 1}, &start, stream);
  }
}

void submit_batch(std::span<const piece> pieces, const stream_scope& stream) {
  const policy rules{true, current_policy().overlap_threshold};
  std::vector<CUdeviceptr> dsts;
  std::vector<CUdeviceptr> srcs;
  std::vector<std::size_t> sizes;
  for (std::size_t first = 0; first < pieces.size(); first += most_pieces_a_call) {
    const auto call = pieces.subspan(first, std::min(most_pieces_a_call, pieces.size() - first));
    std::array<CUmemcpyAttributes, 2> attributes{};
    std::array<std::size_t, 2> starts{};
    std::size_t groups = 0;
    dsts.clear();
    srcs.clear();
    sizes.clear();
    // Attributes apply to runs of pieces, so those with the same flag go together.
    for (const route how : {route::batch_overlap, route::batch}) {
      const std::size_t start = sizes.size();
      for (const auto& each : call) {
        if (choose_route(each.nbytes, stream.facts(), rules) != how) continue;
        dsts.push_back(address_of(each.dst));
        srcs.push_back(address_of(each.src));
        sizes.push_back(each.nbytes);
      }
      if (sizes.size() == start) continue;
      attributes.at(groups) = attributes_for(how);
      starts.at(groups++) = start;
    }
    call_batch(dsts.data(), srcs.data(), sizes, {attributes.data(), groups}, starts.data(),
               stream.handle());
  }
}

}  // namespace detail

void checked_memcpy_async(void* dst, const void* src, std::size_t count, stream_ref stream) {
  using namespace detail;
  if (count == 0) return;
  if (dst == nullptr || src == nullptr) {
    refuse(dst == nullptr ? "dst" : "src", " is a null address with ", count,
           " bytes; pass real memory");
  }
  if (std::max(address_of(dst), address_of(src)) - std::min(address_of(dst), address_of(src)) <
      count) {
    refuse("dst and src overlap within their ", count, " bytes; copy through a temporary");
  }
  const context_scope current{context_of(stream)};
  const stream_facts facts{stream.is_legacy(), query_capture(stream.get())};
  submit({dst, src, count}, choose_route(count, facts, current_policy()), stream.get());
}

status memcpy_async(void* dst, const void* src, std::size_t count, stream_ref stream) noexcept {
  try {
    checked_memcpy_async(dst, src, count, stream);
    return {CUDA_SUCCESS};
  } catch (const cuda_error& error) {
    return {error.code()};
  } catch (const std::bad_alloc&) {
    return {CUDA_ERROR_OUT_OF_MEMORY};
  } catch (...) {
    return {CUDA_ERROR_INVALID_VALUE};
  }
}

}  // namespace streamcopy
