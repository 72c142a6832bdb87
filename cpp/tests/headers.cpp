// What we declare ourselves agrees with the CUDA headers that have it too.
#include "driver/entry_points.hpp"

#include <cstddef>

using streamcopy::detail::atomic_params;

#if CUDA_VERSION >= 13010
using header_atomic = decltype(CUstreamBatchMemOpParams::atomicReduction);
static_assert(sizeof(atomic_params) == sizeof(header_atomic));
static_assert(offsetof(atomic_params, flags) == offsetof(header_atomic, flags));
static_assert(offsetof(atomic_params, reduction) == offsetof(header_atomic, reductionOp));
static_assert(offsetof(atomic_params, data_type) == offsetof(header_atomic, dataType));
static_assert(offsetof(atomic_params, address) == offsetof(header_atomic, address));
static_assert(offsetof(atomic_params, value) == offsetof(header_atomic, value));
static_assert(offsetof(atomic_params, alias) == offsetof(header_atomic, alias));
static_assert(atomic_params::operation_code == CU_STREAM_MEM_OP_ATOMIC_REDUCTION);
static_assert(atomic_params::device_attribute == CU_DEVICE_ATTRIBUTE_ATOMIC_REDUCTION_SUPPORTED);
static_assert(atomic_params::add == CU_STREAM_ATOMIC_REDUCTION_OP_ADD);
static_assert(atomic_params::bitwise_and == CU_STREAM_ATOMIC_REDUCTION_OP_AND);
static_assert(atomic_params::bitwise_or == CU_STREAM_ATOMIC_REDUCTION_OP_OR);
static_assert(atomic_params::unsigned_32 == CU_STREAM_ATOMIC_REDUCTION_UNSIGNED_32);
static_assert(atomic_params::unsigned_64 == CU_STREAM_ATOMIC_REDUCTION_UNSIGNED_64);
#endif
