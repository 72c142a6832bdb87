#!/usr/bin/env bash
# Builds a portable wheel for one Python (the newest by default), installs it outside the checkout
# with no compiler on the path, and runs the demo and the tests there.
source "$(dirname "$0")/common.sh"
version=${1:-3.14}
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

ci/wheels.sh "$version"
"$(conda_python "$version")" -m venv "$scratch/venv"
has_gpu || export STREAMCOPY_DRIVER=sim
(
  cd "$scratch"
  wheel=$(ls -t "$checkout"/dist/*-cp"${version/./}"-manylinux*.whl | head -n 1)
  PATH="$scratch/venv/bin" pip install -q --only-binary :all: "$wheel[test]"
  PATH="$scratch/venv/bin" streamcopy demo
)
"$scratch/venv/bin/pytest" -q -n auto --maxprocesses 6

# The core as part of another CMake project, a file at a time.
install_build_tools
cmake -S cpp/tests/consumer -B "$scratch/consumer" -G Ninja --log-level=WARNING
cmake --build "$scratch/consumer" --parallel "$(nproc)" -- --quiet
STREAMCOPY_DRIVER=sim "$scratch/consumer/consumer"
