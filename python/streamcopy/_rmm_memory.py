"""Device memory from an RMM resource, for `mr=`."""

import functools
from typing import Any

from rmm.pylibrmm.stream import Stream as RmmStream

from streamcopy import _core


class _Handle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@functools.cache
def _service_stream(device: int) -> _core.Stream:
    """Unlike the caller's stream, it is never destroyed and never captures."""
    return _core.Stream(device)


class Block:
    """The bindings drop it only when no stream needs the memory any more."""

    ptr = 0

    def __init__(self, mr: Any, nbytes: int, device: int, stream: int, capturing: bool) -> None:
        if not hasattr(mr, "allocate") or not hasattr(mr, "deallocate"):
            raise TypeError(f"mr is a {type(mr).__name__}; pass an RMM memory resource")
        service = _service_stream(device)
        self._mr = mr
        self._nbytes = nbytes
        self._service = RmmStream(service)
        if nbytes > 0:
            self.ptr = mr.allocate(nbytes, RmmStream(service if capturing else _Handle(stream)))
        if capturing:  # A graph cannot wait for an event from outside.
            service.synchronize()

    def __del__(self) -> None:
        if self.ptr:
            self._mr.deallocate(self.ptr, self._nbytes, self._service)
