#include "world.hpp"

#include <algorithm>
#include <cstring>

namespace sim {
namespace {

constexpr std::size_t most_pieces = 52000;

struct operand {
  char* bytes;
  std::shared_ptr<allocation> range;  // Null if pageable.
};

operand resolve(CUdeviceptr address, std::size_t nbytes) {
  require(address != 0);
  auto range = find_allocation(address);
  // Registered only at its start, or too long. One that starts as pageable counts as that.
  require(!range || range == find_allocation(address + nbytes - 1));
  return {range ? range->backing + (address - range->address) : reinterpret_cast<char*>(address),
          range};
}

bool on_a_gpu(const operand& each) { return each.range && each.range->kind <= memory_kind::pooled; }

/// For contiguous copies. It leaves out boxes and kernels.
void count_link_bytes(const operand& to, const operand& from, std::size_t nbytes) {
  if (on_a_gpu(to) != on_a_gpu(from)) world().knob("link_bytes") += static_cast<long long>(nbytes);
}

/// Only the peer calls copy between two GPUs' pool or mapped memory without access to both.
void require_access(const stream& target, const operand& to, const operand& from) {
  if (to.range && to.range->read_only) violation("a copy writes to a read-only registration");
  if (!on_a_gpu(to) || !on_a_gpu(from) || to.range->device == from.range->device) return;
  for (const auto& each : {to.range, from.range}) {
    require((each->kind == memory_kind::device && !each->mapped) || reaches(*target.owner, *each));
  }
}

double cost_ns(std::size_t route, std::size_t nbytes) {
  const auto& timing = world().timings.at(route);
  const double spread = static_cast<double>(world().knob("noise_permille")) / 1000;
  const double noise = std::uniform_real_distribution{-1.0, 1.0}(world().noise) * spread;
  return (timing.latency_ns + (static_cast<double>(nbytes) / timing.bytes_per_ns)) * (1 + noise);
}

enum class call_kind : std::uint8_t { plain, peer };

CUresult copy_range(CUdeviceptr dst, CUdeviceptr src, size_t nbytes, stream& target,
                    call_kind kind) {
  if (nbytes == 0) return CUDA_SUCCESS;
  const operand to = resolve(dst, nbytes);
  const operand from = resolve(src, nbytes);
  if (kind == call_kind::plain) require_access(target, to, from);
  enqueue(target, {.run = [=] { std::memmove(to.bytes, from.bytes, nbytes); },
                   .touches = {to.range, from.range},
                   .cost_ns = cost_ns(0, nbytes),
                   .takes_slot = true});
  count_link_bytes(to, from, nbytes);
  log_call(kind == call_kind::plain ? "cuMemcpyAsync" : "cuMemcpyPeerAsync", nbytes);
  if (!to.range && !target.capturing) drain(target);
  return CUDA_SUCCESS;
}

template <class Box>
CUresult copy_box(const Box& box, stream& target, call_kind kind) {
  const auto side = [&](CUmemorytype type, const void* host, CUdeviceptr device, size_t pitch,
                        size_t height) {
    require(pitch >= box.WidthInBytes && pitch < size_t{1} << 31 && height >= box.Height);
    const size_t nbytes =
        ((((box.Depth - 1) * height) + box.Height - 1) * pitch) + box.WidthInBytes;
    return resolve(type == CU_MEMORYTYPE_HOST ? reinterpret_cast<CUdeviceptr>(host) : device,
                   nbytes);
  };
  const operand to =
      side(box.dstMemoryType, box.dstHost, box.dstDevice, box.dstPitch, box.dstHeight);
  const operand from =
      side(box.srcMemoryType, box.srcHost, box.srcDevice, box.srcPitch, box.srcHeight);
  if (kind == call_kind::plain) require_access(target, to, from);
  const auto run = [=] {
    for (size_t z = 0; z < box.Depth; ++z) {
      for (size_t y = 0; y < box.Height; ++y) {
        std::memmove(to.bytes + (((z * box.dstHeight) + y) * box.dstPitch),
                     from.bytes + (((z * box.srcHeight) + y) * box.srcPitch), box.WidthInBytes);
      }
    }
  };
  enqueue(target, {.run = run, .touches = {to.range, from.range}, .takes_slot = true});
  log_call("cuMemcpy3DAsync", box.WidthInBytes * box.Height * box.Depth);
  if (!to.range && !target.capturing) drain(target);
  return CUDA_SUCCESS;
}

CUresult MemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t nbytes, CUstream handle) {
  return copy_range(dst, src, nbytes, find_stream(handle), call_kind::plain);
}

CUresult MemsetD8Async(CUdeviceptr dst, unsigned char value, size_t nbytes, CUstream handle) {
  const operand to = resolve(dst, nbytes);
  require(to.range != nullptr);
  enqueue(find_stream(handle), {.run = [=] { std::memset(to.bytes, value, nbytes); },
                                .touches = {to.range},
                                .takes_slot = true});
  log_call("cuMemsetD8Async", nbytes);
  return CUDA_SUCCESS;
}

CUresult Memcpy3DAsync(const CUDA_MEMCPY3D* box, CUstream handle) {
  return copy_box(*box, find_stream(handle), call_kind::plain);
}

stream& peer_stream(CUstream handle, CUcontext dst_owner, CUcontext src_owner) {
  require(dst_owner != nullptr && src_owner != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  stream& target = find_stream(handle);
  refuse_if_capturing(target);
  return target;
}

CUresult MemcpyPeerAsync(CUdeviceptr dst, CUcontext dst_owner, CUdeviceptr src, CUcontext src_owner,
                         size_t nbytes, CUstream handle) {
  return copy_range(dst, src, nbytes, peer_stream(handle, dst_owner, src_owner), call_kind::peer);
}

CUresult Memcpy3DPeerAsync(const CUDA_MEMCPY3D_PEER* box, CUstream handle) {
  return copy_box(*box, peer_stream(handle, box->dstContext, box->srcContext), call_kind::peer);
}

CUresult batch_13000(CUdeviceptr* dsts, CUdeviceptr* srcs, size_t* sizes, size_t count,
                     CUmemcpyAttributes* attributes, size_t* starts, size_t groups,
                     CUstream handle) {
  stream& target = find_stream(handle);
  require(!target.legacy && count > 0 && groups > 0 && groups <= count && starts[0] == 0);
  require(!target.capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);  // The capture stays valid.
  if (count >= most_pieces) violation("a batch this large crashes the driver");
  struct move {
    char* to;
    const char* from;
    size_t nbytes;
  };
  std::vector<move> moves;
  operation work{.takes_slot = true};
  bool pageable_source = false;
  log_call("cuMemcpyBatchAsync", count);
  for (size_t i = 0, group = 0; i < count; ++i) {
    if (group + 1 < groups && i == starts[group + 1]) ++group;
    require(sizes[i] > 0);
    if (attributes[group].srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM) {
      violation("only stream order reads a source at a known time");
    }
    const operand to = resolve(dsts[i], sizes[i]);
    const operand from = resolve(srcs[i], sizes[i]);
    require_access(target, to, from);
    pageable_source = pageable_source || !from.range;
    moves.push_back({to.bytes, from.bytes, sizes[i]});
    work.touches.insert(work.touches.end(), {to.range, from.range});
    work.cost_ns += cost_ns(attributes[group].flags != 0 ? 1 : 2, sizes[i]);
    count_link_bytes(to, from, sizes[i]);
    log_call("piece", sizes[i], attributes[group].flags);
  }
  std::ranges::reverse(moves);  // A batch has no order, so expose code that counts on one.
  work.run = [moves = std::move(moves)] {
    for (const auto& each : moves) std::memmove(each.to, each.from, each.nbytes);
  };
  enqueue(target, std::move(work));
  if (pageable_source) drain(target);
  return CUDA_SUCCESS;
}

CUresult batch_12080(CUdeviceptr* dsts, CUdeviceptr* srcs, size_t* sizes, size_t count,
                     CUmemcpyAttributes* attributes, size_t* starts, size_t groups,
                     size_t* failed_at, CUstream handle) {
  *failed_at = SIZE_MAX;
  return batch_13000(dsts, srcs, sizes, count, attributes, starts, groups, handle);
}

}  // namespace

symbols copy_symbols() {
  const streamcopy::detail::batch_call_12080 older = entry<batch_12080, true>::call;
  const streamcopy::detail::batch_call_13000 newer = entry<batch_13000, true>::call;
  return {SIM_SYMBOL(MemcpyAsync, 4000),
          SIM_SYMBOL(MemsetD8Async, 3020),
          SIM_SYMBOL(Memcpy3DAsync, 3020),
          SIM_SYMBOL(MemcpyPeerAsync, 4000),
          SIM_SYMBOL(Memcpy3DPeerAsync, 4000),
          {"cuMemcpyBatchAsync", 12080, reinterpret_cast<void*>(older)},
          {"cuMemcpyBatchAsync", 13000, reinterpret_cast<void*>(newer)}};
}

}  // namespace sim
