#!/usr/bin/env bash
# Builds into .venv and runs the tests: on the GPU if there is one, else on the simulator.
# Arguments go to pytest.
source "$(dirname "$0")/common.sh"
install_build_tools
has_gpu || export STREAMCOPY_DRIVER=sim

# One build, lightly optimised, makes the package and the C++ tests.
CXXFLAGS=-O1 SKBUILD_BUILD_DIR=build/tests SKBUILD_CMAKE_BUILD_TYPE=None \
  SKBUILD_CMAKE_DEFINE="STREAMCOPY_TESTS=ON;CMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF" \
  CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) pip install -q --no-build-isolation ".[test]"
build/tests/cpp/streamcopy_tests --gtest_brief=1
STREAMCOPY_TEST_EXAMPLES=${STREAMCOPY_TEST_EXAMPLES:-40} pytest -q -n auto --maxprocesses 6 "$@"
