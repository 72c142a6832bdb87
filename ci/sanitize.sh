#!/usr/bin/env bash
# The C++ tests on the simulator, under ThreadSanitizer and under AddressSanitizer with UBSan.
source "$(dirname "$0")/common.sh"
install_build_tools
export STREAMCOPY_DRIVER=sim

# GCC 12's sanitizers crash at start-up on kernels that randomise many address bits.
fixed_addresses=(setarch "$(uname -m)" -R)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()

cpp_tests tsan "-O1 -g1 -fsanitize=thread" "${fixed_addresses[@]}"
cpp_tests asan "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" "${fixed_addresses[@]}"
