#!/usr/bin/env bash
# Runs the tests that use PyTorch on the simulator, with the oldest and the newest version that we
# support. Arguments name other versions.
source "$(dirname "$0")/common.sh"
install_build_tools
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

pip wheel -q --no-build-isolation --no-deps -w "$scratch" .
wheel=$(ls "$scratch"/streamcopy-*.whl)
[ $# -gt 0 ] || set -- 2.6.0 2.14.1
for version in "$@"; do
  python -m venv --clear "$scratch/venv"
  "$scratch/venv/bin/pip" install -q "torch==$version" safetensors "$wheel[test]"
  STREAMCOPY_DRIVER=sim STREAMCOPY_TEST_EXAMPLES=40 "$scratch/venv/bin/pytest" -q -n auto \
    --maxprocesses 6 $(grep -rlw torch tests --include 'test_*.py')
done
