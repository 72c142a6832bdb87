// Preloaded, it counts the calling thread's C++ allocations, streamcopy's locks, and calls of
// msync. The simulator's own are left out.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

namespace {

thread_local bool counting = false;
thread_local long allocations = 0;
thread_local long locks = 0;
thread_local long msyncs = 0;

bool is_in(const void* address, const char* library) {
  Dl_info found{};
  return dladdr(address, &found) != 0 && std::strstr(found.dli_fname, library) != nullptr;
}

}  // namespace

void* operator new(std::size_t nbytes) {
  if (counting && !is_in(__builtin_return_address(0), "libstreamcopy_sim")) ++allocations;
  return std::malloc(nbytes);
}

extern "C" int pthread_mutex_lock(pthread_mutex_t* mutex) {
  static auto* const real = reinterpret_cast<int (*)(pthread_mutex_t*)>(dlsym(RTLD_NEXT, __func__));
  const void* caller = __builtin_return_address(0);
  if (counting && (is_in(caller, "libstreamcopy.so") || is_in(caller, "streamcopy/_core"))) ++locks;
  return real(mutex);
}

extern "C" int msync(void* address, std::size_t nbytes, int flags) {
  ++msyncs;
  return static_cast<int>(syscall(SYS_msync, address, nbytes, flags));
}

extern "C" void start_counting() {
  allocations = locks = msyncs = 0;
  counting = true;
}

extern "C" void stop_counting(long* counts) {
  counting = false;
  counts[0] = allocations;
  counts[1] = locks;
  counts[2] = msyncs;
}
