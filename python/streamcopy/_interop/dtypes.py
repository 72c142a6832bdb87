"""Element types, as NumPy dtypes. `ml_dtypes` supplies those that NumPy lacks."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DLPACK_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DLPACK_NAMES = {
    "bfloat16": (4, 16),
    "float8_e3m4": (7, 8),
    "float8_e4m3": (8, 8),
    "float8_e4m3b11fnuz": (9, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}


def to_dtype(spelling: Any) -> np.dtype[Any]:
    if type(spelling).__module__ == "torch":
        spelling = str(spelling).removeprefix("torch.")
    if isinstance(spelling, str) and spelling in _DLPACK_NAMES:
        import ml_dtypes

        spelling = getattr(ml_dtypes, spelling)
    try:
        dtype: np.dtype[Any] | None = None if spelling is None else np.dtype(spelling)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.shape or dtype.itemsize == 0:
        raise TypeError(f"dtype is {spelling!r}; pass a sized element type such as 'float32'")
    return dtype


def from_dlpack(code: int, bits: int, lanes: int, name: str) -> np.dtype[Any]:
    if lanes == 1:
        for spelling, known in _DLPACK_NAMES.items():
            if known == (code, bits):
                return to_dtype(spelling)
        for kind, known_code in _DLPACK_KINDS.items():
            if known_code == code and bits in _widths(kind):
                return np.dtype(f"{kind}{bits // 8}")
    raise TypeError(
        f"{name} has the DLPack type {code} with {lanes} x {bits} bits, which has no dtype; "
        "view it as bytes"
    )


def _widths(kind: str) -> tuple[int, ...]:
    return {"b": (8,), "f": (16, 32, 64), "c": (64, 128)}.get(kind, (8, 16, 32, 64))


def _is_extension(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ != "numpy"


def dlpack_code(dtype: np.dtype[Any]) -> int:
    if dtype.name in _DLPACK_NAMES:
        return _DLPACK_NAMES[dtype.name][0]
    plain = dtype.kind in _DLPACK_KINDS and dtype.isnative and not _is_extension(dtype)
    if not plain or 8 * dtype.itemsize not in _widths(dtype.kind):
        raise BufferError(f"DLPack has no type for {dtype}; use __cuda_array_interface__")
    return _DLPACK_KINDS[dtype.kind]


def typestr(dtype: np.dtype[Any]) -> str:
    return f"<V{dtype.itemsize}" if _is_extension(dtype) else dtype.str


def field_runs(dtype: np.dtype[Any]) -> list[tuple[int, int]]:
    """The offset and size of each run of bytes in a record's fields; none if they fill it."""
    used = _bytes_in_fields(dtype)
    if used.all():
        return []
    edges = np.flatnonzero(np.diff(used, prepend=False, append=False)).tolist()
    runs = [(start, end - start) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return runs or [(0, 0)]


def _bytes_in_fields(dtype: np.dtype[Any]) -> NDArray[np.bool_]:
    if dtype.subdtype:
        return np.tile(_bytes_in_fields(dtype.base), math.prod(dtype.shape))
    used = np.full(dtype.itemsize, dtype.fields is None)
    for field, offset, *_ in (dtype.fields or {}).values():
        used[offset : offset + field.itemsize] |= _bytes_in_fields(field)
    return used
