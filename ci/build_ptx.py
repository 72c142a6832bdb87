"""Compile cpp/src/kernels/kernels.cu to kernels.ptx; with --check, only compare.

It uses NVRTC 12.8 (`pip install nvidia-cuda-nvrtc-cu12==12.8.93`), whose PTX loads on every
driver that has the batch call.
"""

import ctypes
import importlib.metadata
import sys
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[1] / "cpp" / "src" / "kernels"
OPTIONS = [b"--gpu-architecture=compute_70", b"--std=c++17"]


def load_nvrtc() -> ctypes.CDLL:
    wheel = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12")
    folder = Path(str(wheel.locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.8"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def compile_ptx() -> str:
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
    header = strings((KERNELS / "bodies.hpp").read_bytes())
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source, b"kernels.cu", 1, header, strings(b"bodies.hpp")
    )
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), strings(*OPTIONS)) != 0:
        sys.exit(fetch("ProgramLog"))
    return fetch("PTX")


if __name__ == "__main__":
    target = KERNELS / "kernels.ptx"
    if "--check" not in sys.argv:
        target.write_text(compile_ptx())
    elif target.read_text() != compile_ptx():
        sys.exit(f"{target} is out of date; run ci/build_ptx.py")
