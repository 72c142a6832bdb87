"""Tells PyTorch's allocator that a stream uses a tensor, whose memory `resize_` may free early."""

import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from streamcopy import _core


class _Told:
    """The allocator records an event on the stream when the memory is freed, so it must be open."""

    def __init__(self, handle: int, owner: Any, device: int) -> None:
        cuda = sys.modules["torch"].cuda
        is_theirs = isinstance(owner, cuda.Stream)
        self.stream = owner if is_theirs else cuda.ExternalStream(handle, device)
        self.owner = owner
        # PyTorch never destroys a stream of its pool, whose id is not its handle.
        self.lasts = handle == 1 or (is_theirs and self.stream.stream_id != handle)
        self.was_unused = False
        self._storages: set[weakref.ref[Any]] = set()
        self._most_storages = 0

    def add(self, storages: list[Any]) -> None:
        self.was_unused = False
        if len(self._storages) > self._most_storages:
            self.is_used()
        self._storages.update(map(weakref.ref, storages))

    def is_used(self) -> bool:
        self._storages -= {each for each in [*self._storages] if each() is None}
        self._most_storages = 2 * len(self._storages) + 64
        return self.lasts or bool(self._storages)


_told: dict[tuple[int, int], _Told] = {}


def _let_unused_streams_go() -> None:
    """Only at the second look, since a storage is gone a moment before its memory is."""
    for key, each in [*_told.items()]:
        is_unused = not each.is_used()
        if is_unused and each.was_unused:
            _told.pop(key, None)
        each.was_unused = is_unused


@functools.cache
def stand_in(device: int) -> _core.Stream:
    """It waits for each copy on a stream that may not last, and the allocator is told of it."""
    return _core.Stream(device)


def record_stream(
    tensors: list[Any], storages: list[Any], handle: int, owner: object, device: int
) -> Iterator[None]:
    """Going through the result tells the allocator. For plain tensors that runs no Python code,
    so the bindings can do it once the copy is under way, and no interrupt comes between."""
    if not (told := _told.get(key := (handle, device))):
        _let_unused_streams_go()
        told = _told.setdefault(key, _Told(handle, owner, device))
    if not told.lasts:
        told.add(storages)
    return map(sys.modules["torch"].Tensor.record_stream, tensors, itertools.repeat(told.stream))
