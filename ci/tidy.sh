#!/usr/bin/env bash
# clang-tidy, on one translation unit for each folder.
source "$(dirname "$0")/common.sh"
install_build_tools
pip install -q -r ci/requirements-lint.txt

configure tidy -DSTREAMCOPY_PYTHON=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
python -c "
import json
files = {each['file'] for each in json.load(open('build/tidy/compile_commands.json'))}
print(*sorted((each for each in files if '/_deps/' not in each), reverse=True), sep='\n')" |
  xargs -d '\n' -n 1 -P "$(nproc)" clang-tidy -p build/tidy --quiet
