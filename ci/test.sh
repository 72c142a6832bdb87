#!/usr/bin/env bash
# Builds into .venv and runs the tests: on the GPU if there is one, else on the simulator.
# Arguments go to pytest.
source "$(dirname "$0")/common.sh"
install_build_tools
pip install -q ".[test]"
has_gpu || export STREAMCOPY_DRIVER=sim

if echo '#include <gtest/gtest.h>' | "${CXX:-c++}" -std=c++20 -E -x c++ - >/dev/null 2>&1; then
  build_with tests "-O1"
  build/tests/cpp/streamcopy_tests --gtest_brief=1
else
  echo "Skipped the C++ tests: GoogleTest is not installed (on Debian, libgtest-dev)."
fi
pytest -q "$@"
