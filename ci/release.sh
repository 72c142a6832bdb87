#!/usr/bin/env bash
# The checks that are too slow for each commit. Run it after .ci/run. It needs Debian and micromamba.
packages=(g++-aarch64-linux-gnu qemu-user)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${packages[@]}" || exit
fi
source "$(dirname "$0")/common.sh"

ci/wheels.sh 3.11 3.12 3.13
ci/packaging.sh 3.14
ci/sanitize.sh thread
ci/sanitize.sh address
ci/arm.sh
ci/pytorch_versions.sh
ci/rmm_example.sh
# The benchmarks once each and at small sizes, so that they keep working.
STREAMCOPY_DRIVER=sim pytest -q benchmarks --benchmark-disable
STREAMCOPY_DRIVER=sim python benchmarks/soak.py --copies 20000
