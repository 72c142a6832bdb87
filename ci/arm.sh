#!/usr/bin/env bash
# Cross-compiles the core, the simulator and the C++ tests for aarch64, and runs them under emulation.
# On Debian it needs g++-aarch64-linux-gnu, qemu-user and googletest.
source "$(dirname "$0")/common.sh"
install_build_tools
cross=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)

quietly cmake -S /usr/src/googletest -B build/arm-gtest -G Ninja "${cross[@]}" -DBUILD_GMOCK=OFF \
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_INSTALL_PREFIX="$PWD/build/arm-gtest/installed"
quietly cmake --build build/arm-gtest --target install
build_with arm "-O1" "${cross[@]}" -DCMAKE_PREFIX_PATH="$PWD/build/arm-gtest/installed"
STREAMCOPY_DRIVER=sim qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/cpp/streamcopy_tests --gtest_brief=1
