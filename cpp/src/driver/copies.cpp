#include "driver/copies.hpp"

#include "driver/api.hpp"
#include "driver/pins.hpp"
#include "support/message.hpp"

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

/// A piece's parts between registration boundaries.
void cut_at_boundaries(piece rest, std::vector<piece>& parts) {
  while (rest.nbytes > 0) {
    const std::size_t nbytes =
        bytes_before_boundary(rest.src, bytes_before_boundary(rest.dst, rest.nbytes));
    parts.push_back({rest.dst, rest.src, nbytes});
    rest = {static_cast<std::byte*>(rest.dst) + nbytes,
            static_cast<const std::byte*>(rest.src) + nbytes, rest.nbytes - nbytes};
  }
}

bool meets_boundary(const box& what) {
  const auto on_side = [&](const void* first, box::spacing apart) {
    const std::size_t rows = ((what.slices - 1) * apart.rows_a_slice) + what.rows - 1;
    const std::size_t nbytes = (rows * apart.pitch_bytes) + what.first.nbytes;
    return bytes_before_boundary(first, nbytes) < nbytes;
  };
  return on_side(what.first.dst, what.dst) || on_side(what.first.src, what.src);
}

std::array<box, 2> halves_of(const box& whole) {
  std::array halves{whole, whole};
  const auto extent = whole.slices > 1 ? &box::slices : &box::rows;
  const std::size_t half = whole.*extent / 2;
  const auto offset = [&](box::spacing apart) {
    return half * apart.pitch_bytes * (whole.slices > 1 ? apart.rows_a_slice : 1);
  };
  halves[0].*extent = half;
  halves[1].*extent -= half;
  halves[1].first.dst = static_cast<std::byte*>(whole.first.dst) + offset(whole.dst);
  halves[1].first.src = static_cast<const std::byte*>(whole.first.src) + offset(whole.src);
  return halves;
}

void submit_whole(const piece& what, route how, CUstream stream) {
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

}  // namespace

void submit(const piece& what, route how, copy_target on) {
  if (!on.crosses_boundaries) {
    submit_whole(what, how, on.stream);
    return;
  }
  std::vector<piece> parts;
  cut_at_boundaries(what, parts);
  for (const piece& each : parts) submit_whole(each, how, on.stream);
}

void submit_zeros(std::span<std::byte> memory, CUstream stream) {
  cu().MemsetD8Async(CUdeviceptr{address_of(memory.data())}, std::uint8_t{0}, memory.size(),
                     stream);
}

void submit_batch(std::span<const piece> pieces, std::size_t overlap_threshold, copy_target on) {
  std::vector<piece> parts;
  if (on.crosses_boundaries) {
    for (const piece& each : pieces) cut_at_boundaries(each, parts);
    for (pieces = parts; pieces.size() > most_pieces_a_call;
         pieces = pieces.subspan(most_pieces_a_call)) {
      submit_batch(pieces.first(most_pieces_a_call), overlap_threshold, {on.stream});
    }
  }
  inline_vector<CUdeviceptr, 128> addresses(2 * pieces.size());  // Destinations, then sources.
  inline_vector<std::size_t, 64> sizes(pieces.size());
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
             on.stream);
}

void submit_to_peer(const piece& what, int dst_device, int src_device, CUstream stream) {
  cu().MemcpyPeerAsync(CUdeviceptr{address_of(what.dst)}, primary_context(dst_device),
                       CUdeviceptr{address_of(what.src)}, primary_context(src_device), what.nbytes,
                       stream);
}

void submit_box(const box& what, const memory_facts& dst, const memory_facts& src, copy_target on) {
  if (on.crosses_boundaries && meets_boundary(what)) {
    if (what.rows * what.slices == 1) {
      submit(what.first, route::plain, on);
    } else {
      for (const box& each : halves_of(what)) submit_box(each, dst, src, on);
    }
    return;
  }
  const auto type_of = [](const memory_facts& facts) {
    return on_host(facts.kind) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_UNIFIED;
  };
  const auto described = describe<CUDA_MEMCPY3D>(what, type_of(dst), type_of(src));
  cu().Memcpy3DAsync(&described, on.stream);
}

void submit_box_to_peer(const box& what, int dst_device, int src_device, CUstream stream) {
  auto described = describe<CUDA_MEMCPY3D_PEER>(what, CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_DEVICE);
  described.dstContext = primary_context(dst_device);
  described.srcContext = primary_context(src_device);
  cu().Memcpy3DPeerAsync(&described, stream);
}

}  // namespace streamcopy::detail
