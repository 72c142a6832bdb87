"""`offload_activations`."""

import bisect
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

import streamcopy as sc
from streamcopy._interop.torch_internals import base_of, version_of
from streamcopy.torch._devices import (
    current_stream,
    is_on_gpu,
    restore_anew,
    stash_on_a_side_stream,
)
from streamcopy.torch._storages import View, is_dense

# The most that is on its way in each direction, beside the newest storage: 5 ms of a fast link.
MOST_BYTES_IN_FLIGHT = 256 << 20


class _Storage:
    """A storage as it was when a tensor was saved. It lives as long as the graph needs that."""

    def __init__(self, tensor: Any) -> None:
        storage = tensor.untyped_storage()
        self.version, self.nbytes, self.device = version_of(tensor), storage.nbytes(), tensor.device
        self.stash = stash_on_a_side_stream(
            View(torch.uint8, 0, (self.nbytes,), (1,)).over(storage)
        )
        self.original = weakref.ref(storage)
        self.saved: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self.unread = 0
        self.fetched: Any = None
        """An Upload, or the original if something else has kept that."""

    def fetch(self) -> None:
        if self.fetched is None:
            original, self.unread = self.original(), len(self.saved)
            self.fetched = restore_anew(self.stash, self.device) if original is None else original

    def read(self) -> Any:
        self.fetch()
        storage, self.unread = self.fetched, self.unread - 1
        if self.unread <= 0:
            self.fetched = None
        if not isinstance(storage, sc.Upload):
            return storage
        restored = storage.result()
        if stream := current_stream(self.device):  # Another stream may have read it first.
            restored.record_stream(stream)
        return restored.untyped_storage()


class _Traffic:
    """One device's storages, in the order in which they were saved."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_base = WeakIdKeyDictionary()
        self._saved: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()
        self._numbers = [0]  # In order. Those of storages that have gone are cleared now and then.
        self._leaving: deque[int] = deque()
        self._fetched: dict[int, None] = {}

    def send(self, tensor: Any) -> tuple[int, _Storage]:
        """Views of one base share its count of changes, which other aliases need not."""
        with self._lock:
            number = self._by_base.get(base := base_of(tensor))
            known = self._saved.get(number)
            is_same = known and known.original() is tensor.untyped_storage()
            if known and is_same and known.version == version_of(tensor):
                return number, known
            number = self._by_base[base] = self._numbers[-1] + 1
            if len(self._numbers) > 2 * len(self._saved):
                self._numbers = [each for each in self._numbers if each in self._saved]
            self._numbers.append(number)
            made = self._saved[number] = _Storage(tensor)
            # Their memory is free only once they have been read, so the host cannot run far ahead.
            while self._leaving and self._bytes_of(self._leaving) > MOST_BYTES_IN_FLIGHT:
                if oldest := self._saved.get(self._leaving.popleft()):
                    oldest.stash.wait()
            self._leaving.append(number)
            while self._leaving[0] not in self._saved:
                self._leaving.popleft()
            return number, made

    def _bytes_of(self, numbers: Any) -> int:
        return sum(each.nbytes for each in map(self._saved.get, numbers) if each)

    def _before(self, number: int) -> Iterator[int]:
        room = MOST_BYTES_IN_FLIGHT
        for position in reversed(range(bisect.bisect_left(self._numbers, number))):
            if room <= 0:
                return
            if storage := self._saved.get(self._numbers[position]):
                room -= storage.nbytes
                yield self._numbers[position]

    def read(self, number: int, storage: _Storage) -> Any:
        """The backward pass will want those that were saved just before it next."""
        with self._lock:
            wanted = dict.fromkeys([number, *self._before(number)])
            passed = [
                each for each in self._fetched if each not in wanted and self._is_fetched(each)
            ]
            while passed and self._bytes_of(passed) > MOST_BYTES_IN_FLIGHT:
                if unneeded := self._saved.get(passed.pop(0)):
                    unneeded.fetched = None
            self._fetched = dict.fromkeys(passed) | wanted
            for each in filter(None, map(self._saved.get, wanted)):
                each.fetch()
            return storage.read()

    def _is_fetched(self, number: int) -> bool:
        return getattr(self._saved.get(number), "fetched", None) is not None


@cache
def _traffic(_: Any) -> _Traffic:
    return _Traffic()


def _is_worth_moving(tensor: Any, min_bytes: int) -> bool:
    if type(tensor) is not torch.Tensor or not (is_on_gpu(tensor) and is_dense(tensor)):
        return False
    base = base_of(tensor)
    if isinstance(base, torch.nn.Parameter) or (base.is_leaf and base.requires_grad):
        return False
    # A small slice of a large tensor, such as a batch of a data set, would take all of that along.
    return bool(max(min_bytes, 1) <= tensor.untyped_storage().nbytes() <= 8 * tensor.nbytes)


class _Saved:
    """A saved tensor. Under hooks, autograd leaves it to them to notice a change in place."""

    def __init__(self, min_bytes: int, tensor: Any) -> None:
        self._tensor, self._version = tensor.detach(), version_of(tensor)
        self._view: View | None = None
        if _is_worth_moving(tensor, min_bytes):
            self._view = View.of(tensor)
            self._number, self._storage = _traffic(tensor.device).send(tensor)
            self._storage.saved.add(self)
            self._tensor.data = tensor.new_empty(0)  # It goes on sharing the count of changes.

    def unpack(self) -> Any:
        if (version := version_of(self._tensor)) != self._version:
            raise RuntimeError(
                "a tensor needed for gradient computation has been modified by an inplace "
                f"operation: it is at version {version}, and was saved at version {self._version}"
            )
        if self._view is None:
            return self._tensor
        return self._view.over(_traffic(self._storage.device).read(self._number, self._storage))


def offload_activations(*, min_bytes: int = 1 << 20) -> AbstractContextManager[None]:
    """In its `with` block, move the tensors that autograd saves to the host.

    They come back just ahead of the backward pass, which may be outside the block. Parameters stay,
    and so does any storage under `min_bytes`.
    """
    if not isinstance(min_bytes, int) or isinstance(min_bytes, bool):
        raise TypeError(f"min_bytes is {min_bytes!r}; pass a number of bytes")
    if min_bytes < 0:
        raise ValueError(f"min_bytes is {min_bytes}; pass zero or more bytes")
    hooks: AbstractContextManager[None] = torch.autograd.graph.saved_tensors_hooks(
        partial(_Saved, min_bytes), _Saved.unpack
    )
    return hooks
