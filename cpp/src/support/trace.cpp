#include "support/trace.hpp"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

namespace streamcopy::detail {
namespace {
nvtxDomainHandle_t domain() {
  static nvtxDomainHandle_t handle = nvtxDomainCreateA("streamcopy");
  return handle;
}
}  // namespace

void trace_range::push(const char* name, std::size_t nbytes) noexcept {
  nvtxEventAttributes_t range{};
  range.version = NVTX_VERSION;
  range.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  range.messageType = NVTX_MESSAGE_TYPE_ASCII;
  range.message.ascii = name;
  range.payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64;
  range.payload.ullValue = nbytes;
  nvtxDomainRangePushEx(domain(), &range);
}

void trace_range::pop() noexcept { nvtxDomainRangePop(domain()); }

}  // namespace streamcopy::detail
#else
void streamcopy::detail::trace_range::push(const char*, std::size_t) noexcept {}
void streamcopy::detail::trace_range::pop() noexcept {}
#endif
