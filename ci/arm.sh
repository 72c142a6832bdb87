#!/usr/bin/env bash
# Cross-compiles the core, the simulator and the bindings for aarch64, and runs the C++ and Python
# tests under emulation. Arguments go to pytest. It needs micromamba, and on Debian
# g++-aarch64-linux-gnu and qemu-user.
source "$(dirname "$0")/common.sh"
install_build_tools
export STREAMCOPY_DRIVER=sim QEMU_LD_PREFIX=/usr/aarch64-linux-gnu

# Python takes this script for its own executable, so that a test's child process is emulated too.
prefix=$(conda_prefix python-arm --platform linux-aarch64 python=3.12)
emulated="$prefix/bin/emulated-python" site="$prefix/lib/python3.12/site-packages"
printf '#!/bin/sh\nexec qemu-aarch64 -0 "$0" "%s" "$@"\n' "$prefix/bin/python3.12" >"$emulated"
chmod +x "$emulated"

build_with arm "-O1" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
  -DFETCHCONTENT_TRY_FIND_PACKAGE_MODE=NEVER -DSTREAMCOPY_PYTHON=ON -DPython_EXECUTABLE="$emulated" \
  -DPython_INCLUDE_DIR="$prefix/include/python3.12"
qemu-aarch64 build/arm/cpp/streamcopy_tests --gtest_brief=1

PIP_TARGET=$site PIP_UPGRADE=1 PIP_ONLY_BINARY=:all: PIP_PYTHON_VERSION=3.12 \
  PIP_PLATFORM="manylinux_2_28_aarch64 manylinux2014_aarch64" \
  install_listed "['project']['dependencies']" "['project']['optional-dependencies']['test']"
rm -rf "$site/streamcopy" && cp -r python/streamcopy "$site"
cmake --install build/arm --prefix "$site/streamcopy" >/dev/null
# LD_PRELOAD would reach the emulator itself, which also passes on no NUMA policy, and starts no
# other Arm program.
unfit="allocates_and_locks or prefers_the_gpus_numa_node or a_cpp_consumer"
CXX=aarch64-linux-gnu-g++ STREAMCOPY_TEST_EXAMPLES=10 "$emulated" -m pytest -q -n auto \
  --maxprocesses 6 -k "not ($unfit)" "$@"
