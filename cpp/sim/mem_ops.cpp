#include "world.hpp"

#include <atomic>
#include <cstring>
#include <span>
#include <type_traits>

namespace sim {
namespace {

using streamcopy::detail::atomic_params;

void require_attribute(int attribute) {
  const auto found = world().attributes.find(attribute);
  require(found != world().attributes.end() && found->second != 0, CUDA_ERROR_NOT_SUPPORTED);
}

template <class Word>
Word* locate(CUdeviceptr address, operation& work) {
  if (sizeof(Word) == 8) require_attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS);
  const auto range = find_allocation(address);
  require(range && address % sizeof(Word) == 0);
  require(range->kind == memory_kind::device || range->kind == memory_kind::pinned ||
          range->kind == memory_kind::alias);
  work.touches = {range};
  return reinterpret_cast<Word*>(range->backing + (address - range->address));
}

template <class Word>
operation wait(CUdeviceptr address, Word value, unsigned flags) {
  if ((flags & CU_STREAM_WAIT_VALUE_FLUSH) != 0)
    require_attribute(CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES);
  const unsigned condition = flags & ~unsigned{CU_STREAM_WAIT_VALUE_FLUSH};
  require(condition <= CU_STREAM_WAIT_VALUE_NOR);
  if (condition == CU_STREAM_WAIT_VALUE_NOR)
    require_attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR);
  operation work;
  work.ready = [target = locate<Word>(address, work), value, condition] {
    const Word seen = std::atomic_ref{*target};
    switch (condition) {
      case CU_STREAM_WAIT_VALUE_GEQ:
        return static_cast<std::make_signed_t<Word>>(seen - value) >= 0;
      case CU_STREAM_WAIT_VALUE_EQ: return seen == value;
      case CU_STREAM_WAIT_VALUE_AND: return (seen & value) != 0;
      default: return static_cast<Word>(~(seen | value)) != 0;
    }
  };
  return work;
}

template <class Word>
operation write(CUdeviceptr address, Word value) {
  operation work;
  work.run = [target = locate<Word>(address, work), value] { std::atomic_ref{* target} = value; };
  return work;
}

template <class Word>
operation reduce(const atomic_params& params) {
  operation work;
  work.run = [target = locate<Word>(params.address, work), params] {
    const std::atomic_ref word{*target};
    const auto value = static_cast<Word>(params.value);
    if (params.reduction == atomic_params::add) word += value;
    if (params.reduction == atomic_params::bitwise_and) word &= value;
    if (params.reduction == atomic_params::bitwise_or) word |= value;
  };
  return work;
}

operation decode_atomic(const CUstreamBatchMemOpParams& raw) {
  require(world().version >= atomic_params::first_driver);
  require_attribute(atomic_params::device_attribute);
  atomic_params params{};
  std::memcpy(&params, &raw, sizeof params);
  require(params.flags == 0);
  require(params.reduction == atomic_params::add ||
          params.reduction == atomic_params::bitwise_and ||
          params.reduction == atomic_params::bitwise_or);
  if (params.data_type == atomic_params::unsigned_32) return reduce<std::uint32_t>(params);
  require(params.data_type == atomic_params::unsigned_64);
  return reduce<std::uint64_t>(params);
}

operation decode(const CUstreamBatchMemOpParams& params) {
  std::uint32_t code = 0;  // Not read as the enum, whose range depends on the header's age.
  std::memcpy(&code, &params, sizeof code);
  const auto& waits = params.waitValue;
  const auto& writes = params.writeValue;
  switch (code) {
    case CU_STREAM_MEM_OP_WAIT_VALUE_32:
      return wait<std::uint32_t>(waits.address, waits.value, waits.flags);
    case CU_STREAM_MEM_OP_WAIT_VALUE_64:
      return wait<std::uint64_t>(waits.address, waits.value64, waits.flags);
    case CU_STREAM_MEM_OP_WRITE_VALUE_32: return write<std::uint32_t>(writes.address, writes.value);
    case CU_STREAM_MEM_OP_WRITE_VALUE_64:
      return write<std::uint64_t>(writes.address, writes.value64);
    case atomic_params::operation_code: return decode_atomic(params);
    case CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES:
      require_attribute(CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES);
      return {};
    default: require(code == CU_STREAM_MEM_OP_BARRIER); return {};
  }
}

CUresult StreamBatchMemOp(CUstream handle, unsigned count, CUstreamBatchMemOpParams* params,
                          unsigned flags) {
  stream& target = find_stream(handle);
  require(count > 0 && count < 256 && flags == 0);
  std::vector<operation> decoded;
  for (const auto& each : std::span{params, count}) decoded.push_back(decode(each));
  for (auto& work : decoded) enqueue(target, std::move(work));
  log_call("cuStreamBatchMemOp", count);
  return CUDA_SUCCESS;
}

}  // namespace

symbols mem_op_symbols() { return {SIM_SYMBOL(StreamBatchMemOp, 11070)}; }

}  // namespace sim
