#include "driver/copies.hpp"

#include "driver/api.hpp"
#include "support/message.hpp"

#include <algorithm>
#include <array>
#include <vector>

namespace streamcopy::detail {
namespace {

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

template <class Parameters>
Parameters describe(const box& what, CUmemorytype dst_type, CUmemorytype src_type) {
  Parameters described{.srcMemoryType = src_type, .dstMemoryType = dst_type};
  described.dstHost = what.first.dst;
  described.srcHost = what.first.src;
  described.dstDevice = address_of(what.first.dst);
  described.srcDevice = address_of(what.first.src);
  described.dstPitch = what.dst.pitch_bytes;
  described.srcPitch = what.src.pitch_bytes;
  described.dstHeight = what.dst.rows_a_slice;
  described.srcHeight = what.src.rows_a_slice;
  described.WidthInBytes = what.first.nbytes;
  described.Height = what.rows;
  described.Depth = what.slices;
  return described;
}

}  // namespace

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

void submit_batch(std::span<const piece> pieces, std::size_t overlap_threshold, CUstream stream) {
  std::vector<CUdeviceptr> addresses(2 * pieces.size());  // The destinations, then the sources.
  std::vector<std::size_t> sizes(pieces.size());
  std::array<CUmemcpyAttributes, 2> attributes{};
  std::array<std::size_t, 2> starts{};
  std::size_t groups = 0;
  std::size_t count = 0;
  // Attributes apply to runs of pieces, so those with the same flag go together.
  for (const route how : {route::batch_overlap, route::batch}) {
    const std::size_t start = count;
    for (const auto& each : pieces) {
      if (choose_route(each.nbytes, {}, {true, overlap_threshold}) != how) continue;
      addresses[count] = address_of(each.dst);
      addresses[pieces.size() + count] = address_of(each.src);
      sizes[count++] = each.nbytes;
    }
    if (count == start) continue;
    attributes.at(groups) = attributes_for(how);
    starts.at(groups++) = start;
  }
  call_batch(addresses.data(), &addresses[count], sizes, {attributes.data(), groups}, starts.data(),
             stream);
}

void submit_to_peer(const piece& what, int dst_device, int src_device, CUstream stream) {
  cu().MemcpyPeerAsync(CUdeviceptr{address_of(what.dst)}, primary_context(dst_device),
                       CUdeviceptr{address_of(what.src)}, primary_context(src_device), what.nbytes,
                       stream);
}

void submit_box(const box& what, const memory_facts& dst, const memory_facts& src,
                CUstream stream) {
  const auto type_of = [](const memory_facts& facts) {
    return on_host(facts.kind) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_UNIFIED;
  };
  const auto described = describe<CUDA_MEMCPY3D>(what, type_of(dst), type_of(src));
  cu().Memcpy3DAsync(&described, stream);
}

void submit_box_to_peer(const box& what, int dst_device, int src_device, CUstream stream) {
  auto described = describe<CUDA_MEMCPY3D_PEER>(what, CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_DEVICE);
  described.dstContext = primary_context(dst_device);
  described.srcContext = primary_context(src_device);
  cu().Memcpy3DPeerAsync(&described, stream);
}

}  // namespace streamcopy::detail
