"""RMM's buffer and copy functions, with its signatures and streamcopy's promises.

As in RMM, a host copy on the default stream is complete on return. On any other stream the
operands are held until the stream has passed, a pageable source has been read on return, and a
pageable destination is complete on return.
"""

import operator
from typing import Any, Self

import numpy as np

from streamcopy import _core

try:
    from rmm import DeviceBuffer as _RmmBuffer
    from rmm.mr import get_current_device_resource
    from rmm.pylibrmm.stream import DEFAULT_STREAM, Stream
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "streamcopy.rmm needs RMM; install streamcopy's extra rmm-cu12 or rmm-cu13", name="rmm"
    ) from error

__all__ = [
    "DeviceBuffer",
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
        fault = (
            "stream argument cannot be None"
            if stream is None
            else f"Argument 'stream' has incorrect type ({type(stream).__name__})"
        )
        raise TypeError(f"{fault}; pass an RMM stream, or one with __cuda_stream__")
    return Stream(stream)


def _unsigned(value: Any, name: str) -> int:
    number = operator.index(value)
    if not 0 <= number < 1 << 64:
        raise OverflowError(f"{name} is {number}; it must be from 0 to 2**64 - 1")
    return number


def _host_copy(dst: object, src: object, nbytes: int, stream: Stream, keep: object = None) -> None:
    _core.copy_prefix(dst, src, nbytes, stream, keep, stream.is_default())


def _require_fit(name: str, nbytes: int, buffer: _RmmBuffer) -> None:
    if nbytes > buffer.size:
        raise ValueError(
            f"Argument `{name}` is too large. Need space for {nbytes} bytes, and the buffer has "
            f"{buffer.size}"
        )


def to_device(b: Any, stream: Stream = DEFAULT_STREAM) -> _RmmBuffer:
    """Return a new `rmm.DeviceBuffer`, from the current resource, with a copy of `b`."""
    return _core.to_rmm_buffer(_RmmBuffer, b, _as_stream(stream))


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


def copy_from_host(buffer: _RmmBuffer, ary: Any, stream: Stream = DEFAULT_STREAM) -> None:
    """Fill the start of `buffer` from a host buffer."""
    nbytes = _core.count_bytes(ary, "ary", False)
    _require_fit("ary", nbytes, buffer)
    _host_copy(buffer.ptr, ary, nbytes, _as_stream(stream), buffer)


def copy_to_host(buffer: _RmmBuffer, ary: Any = None, stream: Stream = DEFAULT_STREAM) -> Any:
    """Copy `buffer` to the start of `ary`, or to a new NumPy array, and return that."""
    if ary is None:
        ary = np.empty(buffer.size, np.uint8)
    if (room := _core.count_bytes(ary, "ary", True)) < buffer.size:
        raise ValueError(
            f"Argument `ary` is too small. Need space for {buffer.size} bytes, and it has {room}"
        )
    _host_copy(ary, buffer.ptr, buffer.size, _as_stream(stream), buffer)
    return ary


def copy_from_device(buffer: _RmmBuffer, cuda_ary: Any, stream: Stream = DEFAULT_STREAM) -> None:
    """Fill the start of `buffer` from a contiguous 1-D device array."""
    stream = _as_stream(stream)
    interface = getattr(cuda_ary, "__cuda_array_interface__", None)
    if interface is None:
        raise ValueError(
            "Expected object to support `__cuda_array_interface__`, but cuda_ary is a "
            + type(cuda_ary).__name__
        )
    shape, strides = interface["shape"], interface.get("strides")
    item_bytes = np.dtype(interface["typestr"]).itemsize
    if len(shape) > 1 or (strides is not None and strides[0] != item_bytes):
        raise ValueError(
            f"Only 1-D contiguous arrays are supported, but cuda_ary has shape {shape} and "
            f"strides {strides}; use streamcopy.copy"
        )
    nbytes = shape[0] * item_bytes
    _require_fit("cuda_ary", nbytes, buffer)
    _core.copy_prefix(buffer.ptr, cuda_ary, nbytes, stream, buffer)


def tobytes(buffer: _RmmBuffer, stream: Stream = DEFAULT_STREAM) -> bytes:
    """Return the buffer's contents, complete on any stream."""
    return _core.to_bytes(buffer, _as_stream(stream))


class _AnyRmmBuffer(type):
    """After a change of import, `isinstance` must still take the buffers that others make."""

    def __instancecheck__(cls, thing: object) -> bool:
        return type.__instancecheck__(_RmmBuffer if cls is DeviceBuffer else cls, thing)


class DeviceBuffer(_RmmBuffer, metaclass=_AnyRmmBuffer):  # type: ignore[misc]
    """`rmm.DeviceBuffer`, with streamcopy's copies. It takes the same arguments."""

    __slots__ = ("_resource", "_stream")
    _resource: Any
    _stream: Stream

    def __new__(
        cls, *, ptr: int = 0, size: int = 0, stream: Stream = DEFAULT_STREAM, mr: Any = None
    ) -> Self:
        source, stream = _unsigned(ptr, "ptr"), _as_stream(stream)
        resource = get_current_device_resource() if mr is None else mr
        self: Self = super().__new__(cls, size=size, stream=stream, mr=resource)
        self._resource, self._stream = resource, stream
        if source and size:
            _host_copy(self.ptr, source, size, stream, self)
        return self

    @staticmethod
    def to_device(b: Any, stream: Stream = DEFAULT_STREAM) -> "DeviceBuffer":
        """Return a new buffer, from the current resource, with a copy of `b`."""
        made: DeviceBuffer = _core.to_rmm_buffer(DeviceBuffer, b, _as_stream(stream))
        return made

    def copy(self) -> "DeviceBuffer":
        """Return a new buffer with the same bytes, stream and resource."""
        made = DeviceBuffer(size=self.size, stream=self._stream, mr=self._resource)
        _host_copy(made.ptr, self.ptr, self.size, self._stream, (made, self))
        return made

    def copy_from_host(self, ary: Any, stream: Stream = DEFAULT_STREAM) -> None:
        """Fill the start of the buffer from a host buffer."""
        copy_from_host(self, ary, stream)

    def copy_to_host(self, ary: Any = None, stream: Stream = DEFAULT_STREAM) -> Any:
        """Copy the buffer to the start of `ary`, or to a new NumPy array, and return that."""
        return copy_to_host(self, ary, stream)

    def copy_from_device(self, cuda_ary: Any, stream: Stream = DEFAULT_STREAM) -> None:
        """Fill the start of the buffer from a contiguous 1-D device array."""
        copy_from_device(self, cuda_ary, stream)

    def tobytes(self, stream: Stream = DEFAULT_STREAM) -> bytes:
        """Return the buffer's contents, complete on any stream."""
        return tobytes(self, stream)

    def __bytes__(self) -> bytes:
        return self.tobytes(self._stream)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceBuffer.to_device, (self.copy_to_host(None, self._stream),)
