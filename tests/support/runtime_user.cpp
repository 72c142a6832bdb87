// Stands in for PyTorch's library, which imports its copy from CUDA's runtime.
extern "C" int cudaMemcpyAsync(void* dst, const void* src, unsigned long nbytes, int kind,
                               void* stream);

extern "C" int copy(void* dst, const void* src, unsigned long nbytes, int kind, void* stream) {
  return cudaMemcpyAsync(dst, src, nbytes, kind, stream);
}
