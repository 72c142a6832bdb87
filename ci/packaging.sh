#!/usr/bin/env bash
# Installs the wheel built from the sdist into a clean environment outside the checkout, and runs
# the demo there. With --all, it does the same for the sdist and for a git URL.
source "$(dirname "$0")/common.sh"
pip install -q build
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python -m build --outdir "$scratch/dist" . >"$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }
sources=("$scratch"/dist/*.whl)
[ "${1:-}" != --all ] || sources+=("$scratch"/dist/*.tar.gz "git+file://$PWD")
for source in "${sources[@]}"; do
  python -m venv --clear "$scratch/venv"
  (cd "$scratch" && venv/bin/pip install -q "$source" && venv/bin/streamcopy demo)
done

# The core as part of another CMake project.
install_build_tools
cmake -S cpp/tests/consumer -B "$scratch/consumer" -G Ninja --log-level=WARNING
cmake --build "$scratch/consumer" --parallel "$(nproc)" -- --quiet
STREAMCOPY_DRIVER=sim "$scratch/consumer/consumer"
