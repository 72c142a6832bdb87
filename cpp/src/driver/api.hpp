#pragma once

#include "driver/entry_points.hpp"
#include "driver/errors.hpp"

#include <streamcopy/device.hpp>

#include <string>

// Private to this folder: the rest of the core sees neither `cuda.h` nor a driver call.
namespace streamcopy::detail {

/// Throws `cuda_error`. Without a `cause`, it has the driver's own description.
[[noreturn]] void fail(CUresult code, const char* call, const std::string& cause = {});

template <class Function>
struct entry_point {
  const char* name;
  Function raw{};  ///< Returns the error code.

  driver_result attempt(auto... arguments) const { return {raw(arguments...), name}; }

  /// Throws on an error.
  void operator()(auto... arguments) const { require(attempt(arguments...)); }
};

struct driver_api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument names a member.
#define STREAMCOPY_DECLARE(name, version) entry_point<PFN_cu##name##_v##version> name{"cu" #name};
  STREAMCOPY_ENTRY_POINTS(STREAMCOPY_DECLARE)
#undef STREAMCOPY_DECLARE
  batch_call_12080 batch_12080{};
  batch_call_13000 batch_13000{};
  // From 12.5, or null. The older `StreamGetCtx` refuses a green context's stream on some drivers.
  entry_point<PFN_cuStreamGetCtx_v12050> StreamGetContexts{"cuStreamGetCtx"};
  entry_point<PFN_cuCtxFromGreenCtx_v12040> CtxFromGreenCtx{"cuCtxFromGreenCtx"};
  driver_info info;
};

/// The one door to the driver, loaded on first use. Throws if there is no driver or no device, and
/// in a child forked after first use.
[[nodiscard]] const driver_api& cu();

/// For destructors: null if the driver was never loaded, or after a fork, or once exit has begun.
[[nodiscard]] const driver_api* cu_if_usable() noexcept;

}  // namespace streamcopy::detail
