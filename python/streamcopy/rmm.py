"""RMM's copy functions, with its signatures and streamcopy's promises.

As in RMM, a host copy on the default stream is complete on return. On any other stream the
operands are held until the stream has passed, a pageable source has been read on return, and a
pageable destination is complete on return.
"""

import operator
from typing import Any

import numpy as np

from streamcopy import _core

try:
    from rmm import DeviceBuffer
    from rmm.pylibrmm.stream import DEFAULT_STREAM, Stream
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "streamcopy.rmm needs RMM; install streamcopy's extra rmm-cu12 or rmm-cu13", name="rmm"
    ) from error

__all__ = [
    "copy_device_to_ptr",
    "copy_from_device",
    "copy_from_host",
    "copy_host_to_ptr",
    "copy_ptr_to_host",
    "copy_to_host",
    "to_device",
    "tobytes",
]


def _as_stream(stream: Any) -> Stream:
    if type(stream) is Stream:
        return stream
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(f"stream is {stream!r}; pass an RMM stream, or one with __cuda_stream__")
    return Stream(stream)


def _unsigned(value: Any, name: str) -> int:
    number = operator.index(value)
    if not 0 <= number < 1 << 64:
        raise OverflowError(f"{name} is {number}; it must be from 0 to 2**64 - 1")
    return number


def _host_copy(dst: object, src: object, nbytes: int, stream: Stream, keep: object = None) -> None:
    _core.copy_prefix(dst, src, nbytes, stream, keep, stream.is_default())


def _require_room(name: str, nbytes: int, target: str, room: int) -> None:
    if nbytes > room:
        raise ValueError(f"{name} has {nbytes} bytes but {target} has room for {room}")


def to_device(b: Any, stream: Stream = DEFAULT_STREAM) -> DeviceBuffer:
    """Return a new `rmm.DeviceBuffer`, from the current resource, with a copy of `b`."""
    nbytes = _core.count_bytes(b, "b", False)
    stream = _as_stream(stream)
    buffer = DeviceBuffer(size=nbytes, stream=stream)
    # RMM frees the new buffer in this stream's order, so only a graph has to hold it.
    if _core.copy_prefix(buffer.ptr, b, nbytes, stream, None, stream.is_default()).captured:
        _core.keep_alive(stream, buffer)
    return buffer


def copy_host_to_ptr(hb: Any, db: int, stream: Stream = DEFAULT_STREAM) -> None:
    """Copy a host buffer to a device address."""
    _host_copy(_unsigned(db, "db"), hb, _core.count_bytes(hb, "hb", False), _as_stream(stream))


def copy_ptr_to_host(db: int, hb: Any, stream: Stream = DEFAULT_STREAM) -> None:
    """Fill a host buffer from a device address."""
    _host_copy(hb, _unsigned(db, "db"), _core.count_bytes(hb, "hb", True), _as_stream(stream))


def copy_device_to_ptr(d_src: int, d_dst: int, count: int, stream: Stream = DEFAULT_STREAM) -> None:
    """Copy between device addresses. As in RMM, the source comes first."""
    src, dst = _unsigned(d_src, "d_src"), _unsigned(d_dst, "d_dst")
    _core.memcpy_async(dst, src, _unsigned(count, "count"), _as_stream(stream))


def copy_from_host(buffer: DeviceBuffer, ary: Any, stream: Stream = DEFAULT_STREAM) -> None:
    """Fill the start of `buffer` from a host buffer."""
    nbytes = _core.count_bytes(ary, "ary", False)
    _require_room("ary", nbytes, "buffer", buffer.size)
    _host_copy(buffer.ptr, ary, nbytes, _as_stream(stream), buffer)


def copy_to_host(buffer: DeviceBuffer, ary: Any = None, stream: Stream = DEFAULT_STREAM) -> Any:
    """Copy `buffer` to the start of `ary`, or to a new NumPy array, and return that."""
    if ary is None:
        ary = np.empty(buffer.size, np.uint8)
    _require_room("buffer", buffer.size, "ary", _core.count_bytes(ary, "ary", True))
    _host_copy(ary, buffer.ptr, buffer.size, _as_stream(stream), buffer)
    return ary


def copy_from_device(buffer: DeviceBuffer, cuda_ary: Any, stream: Stream = DEFAULT_STREAM) -> None:
    """Fill the start of `buffer` from a contiguous 1-D device array."""
    stream = _as_stream(stream)
    interface = getattr(cuda_ary, "__cuda_array_interface__", None)
    if interface is None:
        raise ValueError(
            f"cuda_ary is a {type(cuda_ary).__name__} with no __cuda_array_interface__"
        )
    shape, strides = interface["shape"], interface.get("strides")
    item_bytes = np.dtype(interface["typestr"]).itemsize
    if len(shape) > 1 or (strides is not None and strides[0] != item_bytes):
        raise ValueError(
            f"cuda_ary has shape {shape} and strides {strides}; pass a contiguous 1-D array, "
            "or use streamcopy.copy"
        )
    nbytes = shape[0] * item_bytes
    _require_room("cuda_ary", nbytes, "buffer", buffer.size)
    _core.copy_prefix(buffer.ptr, cuda_ary, nbytes, stream, buffer)


def tobytes(buffer: DeviceBuffer, stream: Stream = DEFAULT_STREAM) -> bytes:
    """Return the buffer's contents, complete on any stream."""
    return _core.to_bytes(buffer, _as_stream(stream))
