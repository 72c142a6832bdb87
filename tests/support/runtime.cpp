// Stands in for CUDA's runtime. It copies nothing, and returns a code that a test can recognise.
extern "C" int cudaMemcpyAsync(void*, const void*, unsigned long, int, void*) { return 77; }
