#!/usr/bin/env bash
# Formatting, lints, types, and whether the PTX matches its source.
source "$(dirname "$0")/common.sh"
pip install -q -r ci/requirements-lint.txt

python ci/build_ptx.py --check &
compiling=$!
ruff check .
ruff format --check .
mypy
git ls-files -z '*.cpp' '*.hpp' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run -Werror
wait "$compiling"
