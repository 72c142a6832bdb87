# Sourced by the other scripts. It enters the repository and its virtual environment.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1

# The build requirements, for builds outside pip's isolation.
install_build_tools() {
  python -c "
import tomllib
print(*tomllib.load(open('pyproject.toml', 'rb'))['build-system']['requires'], sep='\n')" |
    pip install -q cmake ninja -r /dev/stdin
}

has_gpu() {
  python -c "import ctypes; exit(ctypes.CDLL('libcuda.so.1').cuInit(0))" 2>/dev/null
}

# Builds the C++ tests in build/$1 with the compiler flags $2, and runs them.
cpp_tests() {
  cmake -S . -B "build/$1" -G Ninja --log-level=WARNING -DSTREAMCOPY_TESTS=ON \
    -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$2"
  cmake --build "build/$1" --parallel "$(nproc)" -- --quiet
  "${@:3}" "build/$1/cpp/streamcopy_tests" --gtest_brief=1
}
