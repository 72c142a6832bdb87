#!/usr/bin/env bash
# The C++ tests, and the Python tests that work the bindings hardest, on the simulator: under
# ThreadSanitizer, and under AddressSanitizer with UBSan.
source "$(dirname "$0")/common.sh"
install_build_tools
install_listed "['project']['dependencies']" "['project']['optional-dependencies']['test']"
export STREAMCOPY_DRIVER=sim

# GCC 12's sanitizers crash at start-up on kernels that randomise many address bits.
fixed_addresses=(setarch "$(uname -m)" -R)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()

# These load large libraries, or fill much memory.
too_heavy="300_000 or pandas or arrow or test_jax or pytorch or safetensors or data_loader"
too_heavy+=" or large or limit or idle or machine or kv_cache"

# $1 names the sanitizer's runtime and the build, and $2 has the compiler flags.
check() {
  build_with "$1" "$2" -DSTREAMCOPY_PYTHON=ON -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
  "${fixed_addresses[@]}" "build/$1/cpp/streamcopy_tests" --gtest_brief=1

  local site="$PWD/build/$1/site" compiler=${CXX:-c++}
  rm -rf "$site" && mkdir "$site" && cp -r python/streamcopy "$site"
  cmake --install "build/$1" --prefix "$site/streamcopy" >/dev/null
  "${fixed_addresses[@]}" env PYTHONPATH="$site" PYTHONMALLOC=malloc STREAMCOPY_TEST_EXAMPLES=20 \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 OPENBLAS_NUM_THREADS=1 \
    TSAN_OPTIONS="halt_on_error=1:allocator_may_return_null=1:suppressions=$PWD/ci/tsan-suppressions.txt" \
    LD_PRELOAD="$("$compiler" -print-file-name="lib$1.so") $("$compiler" -print-file-name=libstdc++.so)" \
    python -m pytest -q --capture=sys -k "not ($too_heavy)" \
    tests/test_{await,bad_input,downloads,dropped_memory,hand_over,inputs,layered_rows,lifetime,like}.py \
    tests/test_{model,ordering,pinning,prefetch,protocols,threads,trees}.py
}

check tsan "-O1 -g1 -fsanitize=thread"
check asan "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
