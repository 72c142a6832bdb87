"""Compile cpp/src/kernels/kernels.cu to the PTX files in its folders; with --check, only compare.

It uses NVRTC 12.8 (`pip install nvidia-cuda-nvrtc-cu12==12.8.93`), whose PTX loads on every
driver that has the batch call.
"""

import ctypes
import importlib.metadata
import sys
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[1] / "cpp" / "src" / "kernels"
MODULES = {
    "copy/copy": ("COPY", 70),
    "add/add": ("ADD", 70),
    "add/add_sm_90": ("ADD", 90),
    "codec/codec": ("CODEC", 70),
}
"""Each file's list of kernels, and its architecture."""


def load_nvrtc() -> ctypes.CDLL:
    wheel = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12")
    folder = Path(str(wheel.locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.8"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def compile_ptx(kernels: str, architecture: int) -> str:
    nvrtc = load_nvrtc()
    program = ctypes.c_void_p()

    def strings(*items: bytes) -> ctypes.Array[ctypes.c_char_p]:
        return (ctypes.c_char_p * len(items))(*items)

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    source = (KERNELS / "kernels.cu").read_bytes()
    headers = sorted([*KERNELS.rglob("*.hpp"), *KERNELS.glob("*.cuh")])
    texts = strings(*(each.read_bytes() for each in headers))
    names = strings(*(f"kernels/{each.relative_to(KERNELS)}".encode() for each in headers))
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source, b"kernels.cu", len(headers), texts, names
    )
    options = strings(
        b"--std=c++20",
        b"--device-as-default-execution-space",
        f"--gpu-architecture=compute_{architecture}".encode(),
        f"-DSTREAMCOPY_MODULE=STREAMCOPY_{kernels}_KERNELS".encode(),
    )
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(fetch("ProgramLog"))
    return fetch("PTX")


if __name__ == "__main__":
    for name, module in MODULES.items():
        target = KERNELS / f"{name}.ptx"
        if "--check" not in sys.argv:
            target.write_text(compile_ptx(*module))
        elif target.read_text() != compile_ptx(*module):
            sys.exit(f"{target} is out of date; run ci/build_ptx.py")
