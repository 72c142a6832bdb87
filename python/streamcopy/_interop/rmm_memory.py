"""Device memory from an RMM resource, for `mr=`. The core decides when, and on which stream."""

from typing import Any

from rmm.pylibrmm.stream import Stream


class _Handle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def allocate(mr: Any, nbytes: int, stream: int) -> Any:
    return mr.allocate(nbytes, Stream(_Handle(stream)))


def deallocate(mr: Any, address: int, nbytes: int, stream: int) -> None:
    mr.deallocate(address, nbytes, Stream(_Handle(stream)))
