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

import streamcopy as sc
from streamcopy._interop.torch_internals import base_of
from streamcopy._interop.torch_storages import other_holders, storage_id
from streamcopy.torch._devices import gpu_type, is_on_gpu
from streamcopy.torch._saved import Saved
from streamcopy.torch._storages import View, as_bytes, is_dense

# The most that is on its way in each direction, unless one storage is larger: 5 ms of a fast link.
MOST_BYTES_IN_FLIGHT = 256 << 20


@cache
def _side_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


class _Storage:
    """A storage that tensors were saved in. It lives as long as the graph needs that."""

    def __init__(self, tensor: Any) -> None:
        self.bytes = as_bytes(tensor.untyped_storage())
        """None once it has left the GPU."""
        self.nbytes, self.device = self.bytes.nbytes, tensor.device
        self.streams: set[Any] = set()
        self.stash: sc.Stash | None = None
        self.saved: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self.unread = 0
        self.fetched: sc.Upload | None = None

    def note_stream(self) -> None:
        if self.device.type == "cuda":
            self.streams.add(torch.cuda.current_stream(self.device))

    def leave(self) -> sc.Stash:
        """It follows the streams that it was saved on, which do not wait for it."""
        self.note_stream()
        side = _side_stream(self.device) if self.streams else None
        for each in self.streams:
            _side_stream(self.device).wait_stream(each)
        with torch.cuda.stream(side):
            self.stash = sc.stash(self.bytes)
        self.bytes = None
        return self.stash

    def fetch(self, stash: sc.Stash) -> sc.Upload:
        out = None if self.device.type == "cuda" else torch.empty(self.nbytes, dtype=torch.uint8)
        self.fetched, self.unread = stash.restore(out=out), len(self.saved)
        return self.fetched

    def read(self) -> Any:
        if not (upload := self.fetched):
            return self.bytes.untyped_storage()
        self.unread -= 1
        if self.unread <= 0:
            self.fetched = None
        restored = upload.result()
        if restored.is_cuda:  # Another stream may have read it first.
            restored.record_stream(torch.cuda.current_stream(self.device))
        return restored.untyped_storage()


class _InFlight:
    """A copy holds device memory until it has run, so the host must stay close to the link."""

    def __init__(self) -> None:
        self._copies: deque[tuple[sc.Transfer, int]] = deque()

    def make_room(self, nbytes: int) -> None:
        while self._copies and self._copies[0][0].done():
            self._copies.popleft()
        while self._copies and sum(n for _, n in self._copies) + nbytes > MOST_BYTES_IN_FLIGHT:
            self._copies.popleft()[0].wait()

    def add(self, transfer: sc.Transfer, nbytes: int) -> None:
        self._copies.append((transfer, nbytes))


class _Traffic:
    """One device's storages, in the order in which they were saved."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._saved: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()
        self._numbers = [0]  # In order. Those of storages that have gone are cleared now and then.
        self._on_gpu: dict[int | None, int] = {}
        self._leaving, self._arriving = _InFlight(), _InFlight()
        self._fetched: dict[int, None] = {}

    def add(self, tensor: Any) -> tuple[int, _Storage]:
        with self._lock:
            number = self._on_gpu.get(key := storage_id(tensor), 0)
            if not (storage := self._saved.get(number)):
                number = self._on_gpu[key] = self._numbers[-1] + 1
                if len(self._numbers) > 2 * len(self._saved):
                    self._numbers = [each for each in self._numbers if each in self._saved]
                self._numbers.append(number)
                storage = self._saved[number] = _Storage(tensor)
            storage.note_stream()
            self._send(False)
            return number, storage

    def send_all(self) -> None:
        with self._lock:
            self._send(True)

    def _send(self, looks_at_all: bool) -> None:
        """A storage leaves once autograd alone holds it, since nobody can write it after that."""
        newest = self._numbers[-1]
        for key, number in [*self._on_gpu.items()]:
            if not looks_at_all and newest % (1 + (newest - number) // 8):
                continue  # What has been held for long is looked at less often.
            if (storage := self._saved.get(number)) and other_holders(storage.bytes)[0]:
                continue
            del self._on_gpu[key]
            if storage:
                self._leaving.make_room(storage.nbytes)
                self._leaving.add(storage.leave()._taken, storage.nbytes)

    def _bytes_of(self, numbers: Any) -> int:
        return sum(each.nbytes for each in map(self._saved.get, numbers) if each)

    def _before(self, number: int) -> Iterator[int]:
        room = MOST_BYTES_IN_FLIGHT
        for position in reversed(range(bisect.bisect_left(self._numbers, number))):
            if room <= 0:
                return
            if (storage := self._saved.get(self._numbers[position])) and storage.stash:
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
                if each.stash and not each.fetched:
                    self._arriving.make_room(each.nbytes)
                    self._arriving.add(each.fetch(each.stash)._work, each.nbytes)
            return storage.read()

    def _is_fetched(self, number: int) -> bool:
        return getattr(self._saved.get(number), "fetched", None) is not None


_traffic: dict[Any, _Traffic] = {}


def _is_worth_moving(tensor: Any, min_bytes: int) -> bool:
    if type(tensor) is not torch.Tensor or not (is_on_gpu(tensor) and is_dense(tensor)):
        return False
    base = base_of(tensor)
    if isinstance(base, torch.nn.Parameter) or (base.is_leaf and base.requires_grad):
        return False
    # A small slice of a large tensor, such as a batch of a data set, would take all of that along.
    return bool(max(min_bytes, 1) <= tensor.untyped_storage().nbytes() <= 8 * tensor.nbytes)


class _Saved(Saved):
    def __init__(self, min_bytes: int, tensor: Any) -> None:
        super().__init__(tensor)
        self._view: View | None = None
        if _is_worth_moving(tensor, min_bytes):
            if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "activations cannot be offloaded in a graph; capture without that"
                )
            self._view = View.of(tensor)
            self._traffic = _traffic.get(tensor.device) or _traffic.setdefault(
                tensor.device, _Traffic()
            )
            self._number, self._storage = self._traffic.add(tensor)
            self._storage.saved.add(self)
            self._let_go_of_memory()

    def unpack(self) -> Any:
        kept = super().unpack()
        if self._view is None:
            return kept
        return self._view.over(self._traffic.read(self._number, self._storage))


class _Hooks(torch.autograd.graph.saved_tensors_hooks):  # type: ignore[misc]
    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            for each in [*_traffic.values()]:
                each.send_all()


def offload_activations(*, min_bytes: int = 1 << 20) -> AbstractContextManager[None]:
    """In its `with` block, move the tensors that autograd saves to the host.

    Each leaves once nothing else holds it, and comes back just ahead of the backward pass, which
    may be outside the block. Parameters stay, and so does any storage under `min_bytes`.
    """
    if not isinstance(min_bytes, int) or isinstance(min_bytes, bool):
        raise TypeError(f"min_bytes is {min_bytes!r}; pass a number of bytes")
    if min_bytes < 0:
        raise ValueError(f"min_bytes is {min_bytes}; pass zero or more bytes")
    gpu_type()
    return _Hooks(partial(_Saved, min_bytes), _Saved.unpack)
