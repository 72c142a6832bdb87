#!/usr/bin/env bash
# Cross-compiles the core, the simulator and the C++ tests for aarch64, and runs them under emulation.
# On Debian it needs g++-aarch64-linux-gnu and qemu-user.
source "$(dirname "$0")/common.sh"
install_build_tools

build_with arm "-O1" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
  -DFETCHCONTENT_TRY_FIND_PACKAGE_MODE=NEVER
STREAMCOPY_DRIVER=sim qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/cpp/streamcopy_tests --gtest_brief=1
