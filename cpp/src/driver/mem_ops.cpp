#include "driver/mem_ops.hpp"

#include "driver/api.hpp"
#include "driver/pointers.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace streamcopy::detail {
namespace {

constexpr std::size_t most_ops_a_call = 255;

/// Checks operations and puts them in the driver's form.
class encoder {
 public:
  encoder(int device, registration_uses& registered)
      : registered_{registered}, features_{supported_mem_ops(device)} {}

  [[nodiscard]] CUstreamBatchMemOpParams encode(const mem_op& op, std::size_t index) {
    index_ = index;
    CUstreamBatchMemOpParams params{};
    std::memset(&params, 0, sizeof params);
    std::visit([&](const auto& each) { fill(params, each); }, op);
    return params;
  }

 private:
  void require(bool supported, const char* what, const char* attribute) const {
    if (supported) return;
    fail(CUDA_ERROR_NOT_SUPPORTED, cu().StreamBatchMemOp.name,
         message("ops[", index_, "] is ", what, ", which needs a device with ", attribute));
  }

  CUdeviceptr locate(word target, std::uint64_t value) {
    const operand_name name{"ops", index_};
    const std::uintptr_t address = address_of(target.address);
    const std::size_t width = target.wide ? 8 : 4;
    if (!target.wide && value >> 32 != 0) {
      refuse(name, " has the value ", value,
             ", which does not fit in 32 bits; use a 64-bit target");
    }
    if (address % width != 0) {
      refuse(name, " has a target at ", target.address, ", which is not aligned to ", width,
             " bytes");
    }
    require(!target.wide || features_.wide_values, "a 64-bit operation",
            "CAN_USE_64_BIT_STREAM_MEM_OPS");
    if (!last_.covers(address, width)) {
      last_ = inspect({registered_, true}, address, width, name);
      if (last_.kind == memory_kind::managed || !last_.mapped) {
        refuse(name, " has a target in ", last_.mapped ? "managed" : "pageable or unmapped",
               " memory; use device memory or pinned_empty");
      }
      if (last_.kind == memory_kind::device && in_stream_ordered_pool(address)) {
        refuse(name, " has a target in a stream-ordered pool, which the driver refuses; use ",
               "pinned_empty, or a device_empty array of at most 64 KiB");
      }
    }
    return address + last_.device_offset;
  }

  template <class Params>
  void set_operands(Params& params, word target, std::uint64_t value) {
    params.address = locate(target, value);
    if (target.wide) {
      params.value64 = value;
    } else {
      params.value = static_cast<cuuint32_t>(value);
    }
  }

  void fill(CUstreamBatchMemOpParams& params, const wait_value& op) {
    constexpr std::array<unsigned, 4> conditions{CU_STREAM_WAIT_VALUE_GEQ, CU_STREAM_WAIT_VALUE_EQ,
                                                 CU_STREAM_WAIT_VALUE_AND,
                                                 CU_STREAM_WAIT_VALUE_NOR};
    const auto until = static_cast<std::size_t>(op.until);
    if (until >= conditions.size()) refuse("ops[", index_, "] has the unknown condition ", until);
    require(op.until != condition::bitwise_nor || features_.wait_nor, "a 'nor' wait",
            "CAN_USE_STREAM_WAIT_VALUE_NOR");
    require(!op.flush || features_.flush, "a wait with a flush", "CAN_FLUSH_REMOTE_WRITES");
    auto& wait = params.waitValue;
    wait.operation =
        op.target.wide ? CU_STREAM_MEM_OP_WAIT_VALUE_64 : CU_STREAM_MEM_OP_WAIT_VALUE_32;
    wait.flags = conditions[until] | (op.flush ? unsigned{CU_STREAM_WAIT_VALUE_FLUSH} : 0U);
    set_operands(wait, op.target, op.value);
  }

  void fill(CUstreamBatchMemOpParams& params, const write_value& op) {
    auto& write = params.writeValue;
    write.operation =
        op.target.wide ? CU_STREAM_MEM_OP_WRITE_VALUE_64 : CU_STREAM_MEM_OP_WRITE_VALUE_32;
    set_operands(write, op.target, op.value);
  }

  void fill(CUstreamBatchMemOpParams& params, const atomic_reduction& op) {
    constexpr std::array reductions{atomic_params::add, atomic_params::bitwise_and,
                                    atomic_params::bitwise_or};
    const auto which = static_cast<std::size_t>(op.op);
    if (which >= reductions.size()) refuse("ops[", index_, "] has the unknown reduction ", which);
    if (const int version = cu().info.version; version < atomic_params::first_driver) {
      fail(
          CUDA_ERROR_NOT_SUPPORTED, cu().StreamBatchMemOp.name,
          message("ops[", index_, "] is an atomic reduction, which needs a CUDA 13.1 driver; this ",
                  "one is ", version / 1000, ".", version % 1000 / 10));
    }
    require(features_.atomic_reduction, "an atomic reduction", "ATOMIC_REDUCTION_SUPPORTED");
    const atomic_params atomic{
        .operation = atomic_params::operation_code,
        .flags = 0,
        .reduction = reductions[which],
        .data_type = op.target.wide ? atomic_params::unsigned_64 : atomic_params::unsigned_32,
        .address = locate(op.target, op.value),
        .value = op.value,
        .alias = 0};
    std::memcpy(&params, &atomic, sizeof atomic);
  }

  static void fill(CUstreamBatchMemOpParams& params, const memory_barrier& op) {
    params.memoryBarrier.operation = CU_STREAM_MEM_OP_BARRIER;
    params.memoryBarrier.flags = op.scope == barrier_scope::device
                                     ? CU_STREAM_MEMORY_BARRIER_TYPE_GPU
                                     : CU_STREAM_MEMORY_BARRIER_TYPE_SYS;
  }

  void fill(CUstreamBatchMemOpParams& params, const flush_remote_writes&) const {
    require(features_.flush, "a flush of remote writes", "CAN_FLUSH_REMOTE_WRITES");
    params.flushRemoteWrites.operation = CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES;
  }

  registration_uses& registered_;
  mem_op_features features_;
  memory_facts last_;
  std::size_t index_{};
};

}  // namespace

std::function<void(stream_handle)> encode_mem_ops(std::span<const mem_op> ops, int device,
                                                  registration_uses& registered) {
  encoder checker{device, registered};
  std::vector<CUstreamBatchMemOpParams> all;
  all.reserve(ops.size());
  for (const auto& op : ops) all.push_back(checker.encode(op, all.size()));
  return [all = std::move(all)](stream_handle stream) mutable {
    for (std::size_t first = 0; first < all.size(); first += most_ops_a_call) {
      const auto count = static_cast<unsigned>(std::min(most_ops_a_call, all.size() - first));
      cu().StreamBatchMemOp(stream, count, &all[first], 0U);
    }
  };
}

}  // namespace streamcopy::detail
