#!/usr/bin/env bash
# Formatting, lints, types, and whether the PTX matches its source.
source "$(dirname "$0")/common.sh"
install_build_tools
pip install -q -r ci/requirements-lint.txt

ruff check .
ruff format --check .
mypy
git ls-files -z '*.cpp' '*.hpp' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run -Werror
python ci/build_ptx.py --check

cmake -S . -B build/lint -G Ninja --log-level=WARNING -DSTREAMCOPY_PYTHON=ON -DSTREAMCOPY_TESTS=ON \
  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
git ls-files -z 'cpp/*.cpp' 'python/*.cpp' |
  xargs -0 -n 1 -P "$(nproc)" clang-tidy -p build/lint --quiet
