# Sourced by the other scripts. It enters the repository and its virtual environment.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE # Or each test's child process would compile PyTorch again.

# Installs the requirements that pyproject.toml lists under each key, such as "['project']['x']".
install_listed() {
  for keys in "$@"; do
    python -c "
import tomllib
print(*tomllib.load(open('pyproject.toml', 'rb'))$keys, sep='\n')"
  done | pip install -q -r /dev/stdin
}

# For builds outside pip's isolation.
install_build_tools() {
  pip install -q cmake ninja
  install_listed "['build-system']['requires']"
}

has_gpu() {
  python -c "import ctypes; exit(ctypes.CDLL('libcuda.so.1').cuInit(0))" 2>/dev/null
}

# Sets up build/$1, with the C++ tests. The rest goes to CMake.
configure() {
  quietly cmake -S . -B "build/$1" -G Ninja -DSTREAMCOPY_TESTS=ON -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_UNITY_BUILD=ON -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" "${@:2}"
}

# The same, and builds it with the compiler flags $2.
build_with() {
  configure "$1" -DCMAKE_CXX_FLAGS="$2" "${@:3}"
  cmake --build "build/$1" --parallel "$(nproc)" -- --quiet
}

# Shows a command's output only if it fails.
quietly() {
  local printed
  printed=$("$@" 2>&1) || { echo "$printed" >&2; return 1; }
}

# Prints the folder of an environment named $1, with the conda-forge packages that follow.
conda_prefix() {
  local prefix="$PWD/build/conda/$1"
  [ -d "$prefix/bin" ] || quietly micromamba create -y -p "$prefix" -c conda-forge "${@:2}" || return
  echo "$prefix"
}

# Prints the path of a Python, such as 3.12 or the free-threaded 3.14t.
conda_python() {
  local package=python-gil prefix
  [[ $1 != *t ]] || package=python-freethreading
  [[ $1 > 3.12 ]] || package=python
  prefix=$(conda_prefix "python-$1" "$package=${1%t}" pip) || return
  echo "$prefix/bin/python"
}
