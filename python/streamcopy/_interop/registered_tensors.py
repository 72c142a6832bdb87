"""A tensor's storage can free its memory while we hold it. Its registrations then end.

Pinned pages stay with their address, so whatever got that address next would be read from the old
pages, by PyTorch's own copies too.
"""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from streamcopy import _core
from streamcopy._interop import torch_internals
from streamcopy._interop.torch import is_tensor_type


class _Watch:
    """It lasts as long as the storage's memory is pinned."""

    def __init__(self, storage: Any) -> None:
        self._storage, self._process = storage, os.getpid()
        self.address, self._nbytes = storage.data_ptr(), storage.nbytes()
        self._has_ended = False
        watch = weakref.ref(self)  # The storage and the bindings must not keep it.
        self._undo = torch_internals.around_sharing(
            storage, lambda share: alive._share(share) if (alive := watch()) else share()
        )
        if storage.resizable():
            self._entry = _core.watch_memory(
                self.address, self._nbytes, lambda: alive._check() if (alive := watch()) else None
            )

    def _check(self) -> None:
        if not self._has_ended and self._storage.data_ptr() != self.address:
            self._has_ended = True
            _core.unregister(self.address, self._nbytes)

    def _share(self, share: Callable[[], object]) -> object:
        if self._process != os.getpid():
            return share()
        self._check()
        if not (self._has_ended or self._storage.is_shared()):
            if not _core.unregister(self.address, self._nbytes):
                raise ValueError(
                    "sharing this tensor would free registered memory, which a graph or a pending "
                    "memory wait keeps pinned; share it before you register it"
                )
            self._has_ended = True
        shared = share()
        self._check()
        return shared

    def __del__(self) -> None:
        self._undo()


_watches: weakref.WeakValueDictionary[tuple[int, int], _Watch] = weakref.WeakValueDictionary()


def watch(buffer: Any) -> object:
    """What a registration must hold, if the buffer is a tensor or a view of one."""
    while isinstance(buffer, memoryview | sys.modules["numpy"].ndarray):
        buffer = buffer.obj if isinstance(buffer, memoryview) else buffer.base
    if not is_tensor_type(type(buffer)):
        return None
    storage = buffer.untyped_storage()
    key = id(storage), storage.data_ptr()
    known = _watches.get(key)
    if known is None or known._has_ended:
        known = _watches[key] = _Watch(storage)
    return known
