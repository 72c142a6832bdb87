#!/usr/bin/env bash
# Builds examples/rmm against the installed streamcopy and the librmm wheel, and runs it on a GPU.
source "$(dirname "$0")/common.sh"
install_build_tools
# The runtime's headers include crt/, which comes in a wheel of its own.
pip install -q librmm-cu13==26.10.0 "nvidia-cuda-crt>=13,<14"
packages=$(python -c "import sysconfig; print(sysconfig.get_path('platlib'))")

cmake -S examples/rmm -B build/rmm-example -G Ninja --log-level=WARNING \
  -Dstreamcopy_DIR="$(streamcopy --cmake-dir)" \
  -DCMAKE_PREFIX_PATH="$packages/librmm;$packages/rapids_logger;$packages/nvidia/cu13"
cmake --build build/rmm-example
if has_gpu; then
  build/rmm-example/rmm_example
else
  echo "Built the RMM example; running it needs a GPU."
fi
