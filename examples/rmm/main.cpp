#include <streamcopy/streamcopy.hpp>

#include <cuda/stream_ref>
#include <rmm/cuda_stream.hpp>
#include <rmm/detail/error.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/device_uvector.hpp>

#include <iostream>
#include <numeric>
#include <vector>

namespace sc = streamcopy;

static_assert(std::is_convertible_v<cudaStream_t, sc::stream_ref>);
static_assert(std::is_convertible_v<cuda::stream_ref, sc::stream_ref>);
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"  // Older code still has this type.
static_assert(std::is_convertible_v<rmm::cuda_stream_view, sc::stream_ref>);

int main() {
  constexpr std::size_t count = 1000;
  const rmm::cuda_stream owned;
  const cuda::stream_ref stream{owned.value()};

  // The source is read before the call returns, so it may go out of scope.
  rmm::device_uvector<int> numbers{count, stream};
  {
    std::vector<int> source(count);
    std::iota(source.begin(), source.end(), 0);
    sc::copy_from(numbers.data(), source, stream);
  }

  // By value: a loop variable is safe.
  for (int i = 0; i < 3; ++i) sc::set_value_async(numbers.data() + i, -i, stream);

  // The bare rule, where rmm::detail::memcpy_async was.
  rmm::device_buffer buffer{count * sizeof(int), stream};
  RMM_CUDA_TRY(sc::memcpy_async(buffer.data(), numbers.data(), buffer.size(), stream));

  // A pageable destination is complete on return.
  std::vector<int> result(count);
  sc::copy(result.data(), buffer.data(), buffer.size(), stream);

  const bool right = result[2] == -2 && result[3] == 3 && result.back() == 999;
  std::cout << (right ? "the values arrived intact\n" : "wrong values\n");
  return right ? 0 : 1;
}
