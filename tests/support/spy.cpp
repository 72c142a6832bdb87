// A driver that prints each copy call and passes it on to the one that SPY_TARGET names.
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

using plain_call = int(void*, void*, std::size_t, void*);
using batch_call = int(void*, void*, std::size_t*, std::size_t, unsigned*, void*, std::size_t,
                       void*, void*);

plain_call* real_plain;
batch_call* real_batch;

int plain(void* dst, void* src, std::size_t nbytes, void* stream) {
  dprintf(1, "plain %zu\n", nbytes);
  return real_plain(dst, src, nbytes, stream);
}

// The older signature has one more argument, which the newer one ignores.
int batch(void* dsts, void* srcs, std::size_t* sizes, std::size_t count, unsigned* attributes,
          void* starts, std::size_t groups, void* eighth, void* ninth) {
  const unsigned order = attributes[0];
  const unsigned flags = attributes[5];
  dprintf(1, "%s %zu\n", order != 1 ? "misordered" : flags == 1 ? "overlap" : "batch", sizes[0]);
  return real_batch(dsts, srcs, sizes, count, attributes, starts, groups, eighth, ninth);
}

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** found, int version, std::uint64_t flags,
                                   void* status) {
  static auto* const real = reinterpret_cast<decltype(&cuGetProcAddress_v2)>(
      dlsym(dlopen(std::getenv("SPY_TARGET"), RTLD_NOW), "cuGetProcAddress_v2"));
  const int code = real(name, found, version, flags, status);
  if (*found != nullptr && std::string_view{name} == "cuMemcpyAsync") {
    real_plain = reinterpret_cast<plain_call*>(*found);
    *found = reinterpret_cast<void*>(plain);
  } else if (*found != nullptr && std::string_view{name} == "cuMemcpyBatchAsync") {
    real_batch = reinterpret_cast<batch_call*>(*found);
    *found = reinterpret_cast<void*>(batch);
  }
  return code;
}
