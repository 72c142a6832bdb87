#!/usr/bin/env bash
# Builds the sdist, and from it a manylinux_2_28 wheel for each Python, into dist/.
# Arguments choose the versions, as in `ci/wheels.sh 3.12 3.14`. It needs micromamba.
source "$(dirname "$0")/common.sh"
command -v micromamba >/dev/null || { echo "Install micromamba first." >&2; exit 1; }
[ $# -gt 0 ] || set -- 3.11 3.12 3.13 3.14
machine=$(uname -m)
platform=linux-${machine/x86_64/64}
tools=$(conda_prefix compiler "gxx_$platform=14" "sysroot_$platform=2.28" patchelf)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The compiler's C++ library is newer than the platform allows, so each binary has a private copy.
# Each must also call its own instances of the library's templates, which use that copy's state.
# Its built-in specs, unlike conda's, put no path of the build machine into the binaries.
compiler="$tools/bin/$machine-conda-linux-gnu-g++"
"$compiler" -dumpspecs >"$scratch/specs"
linking="-specs=$scratch/specs -static-libstdc++ -Wl,--exclude-libs,ALL,-Bsymbolic-functions"

pip install -q build auditwheel
quietly python -m build --sdist --outdir "$scratch" .
for version in "$@"; do
  CXX=$compiler LDFLAGS=$linking \
    quietly "$(conda_python "$version")" -m pip wheel --no-deps --no-cache-dir \
    --wheel-dir "$scratch/$version" "$scratch"/*.tar.gz
  PATH="$PATH:$tools/bin" quietly auditwheel repair --plat "manylinux_2_28_$machine" --only-plat \
    --wheel-dir dist "$scratch/$version"/*.whl
done
mv "$scratch"/*.tar.gz dist
ls dist
