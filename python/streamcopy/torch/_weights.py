"""One offloaded layer's weights: where their values are, and how a change to them is kept."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

import streamcopy as sc
from streamcopy._interop.torch_internals import version_of
from streamcopy.torch._storages import OnUse, Storages, inner_tensors

# Below this, the launches take longer than the link saves.
_LEAST_COMPRESSED_BYTES = 4 << 20


def _class_in_use(kind: type) -> type:
    """A change through `data` would not count as one, but one through `detach()` does."""
    members = {
        "__slots__": (),
        "__torch_function__": torch.nn.Parameter.__torch_function__,  # It is switched off.
        "data": property(torch.Tensor.detach, torch.Tensor.data.__set__),
    }
    return type(kind.__name__, (kind,), members)


_CLASSES_IN_USE = {each: _class_in_use(each) for each in (torch.Tensor, torch.nn.Parameter)}
_PLAIN_CLASSES = {in_use: plain for plain, in_use in _CLASSES_IN_USE.items()}


def _lend(storage: Any) -> Any:
    """Another storage over the same bytes. It lives for as long as some tensor uses it."""
    return storage[: storage.nbytes()]


class Weights:
    """Their values are in a stash, or in ordinary host memory while a `state_dict()` has them.

    While they are in use, the tensors have device memory, which the caller provides.
    """

    def __init__(self, tensors: list[Any], compress: bool | str, on_use: OnUse) -> None:
        self._tensors, self._compress, self._on_use = tensors, compress, on_use
        self.storages = Storages(tensors)
        self._stash: sc.Stash | None = None
        self._host: list[Any] = []
        self._host_loans: dict[int, weakref.ref[Any]] = {}
        self._memory: list[Any] = []
        self._loans: list[weakref.ref[Any]] = []
        self._given: list[Any] = []
        self._versions: list[int | None] = []
        self.in_use = self.may_have_changed = False
        self.edition = 0
        """It rises whenever a copy on the device may have become stale."""
        self._keep(self.storages.as_vectors(self.storages.current()))
        self.storages.take(on_use)

    @property
    def host_nbytes(self) -> int:
        return self._stash.host_nbytes if self._stash else sum(each.nbytes() for each in self._host)

    @property
    def is_stashed(self) -> bool:
        return self._stash is not None

    def copy_to(self, vectors: list[Any]) -> sc.Upload | None:
        """They are ready on the current stream, after the `result()` of what it returns."""
        if self._stash:
            return self._stash.restore(out=vectors)
        sc.copy_tree(vectors, self.storages.as_vectors(self._host))
        return None

    def use(self, memory: Sequence[Any]) -> None:
        """Gives the tensors memory that has their values."""
        self._point_at(memory)
        self._versions = [*map(version_of, self.storages.tensors)]

    def _point_at(self, memory: Sequence[Any]) -> None:
        loans = [*map(_lend, memory)]
        self._given = self.storages.give(loans)
        self._memory, self.in_use = list(memory), True
        self._loans = [each for each in self._loans if each() is not None]
        self._loans += map(weakref.ref, loans)
        for each in self.storages.tensors:
            each.__class__ = _CLASSES_IN_USE.get(type(each), type(each))

    def put_away(self, even_if_shared: bool = False) -> None:
        """Keeps any change, and takes the memory back, unless other tensors still use it."""
        memory = self._memory if self.storages.still_are(self._given) else self._follow_tensors()
        now, self._given = self.storages, []
        if self._versions != [*map(version_of, now.tensors)]:
            self.may_have_changed = True
        for each in now.tensors:
            each.__class__ = _PLAIN_CLASSES.get(type(each), type(each))
        now.take(self._on_use)
        try:
            if even_if_shared or all(each() is None for each in self._loans):
                if self.may_have_changed or not self._stash:
                    self._keep(now.as_vectors(memory))
                self._memory, self.in_use = [], False
        finally:
            if self.in_use:
                self._point_at(memory)

    def _follow_tensors(self) -> list[Any]:
        """For tensors that were given other memory or layouts. Returns their memory."""
        before, now = self.storages, Storages(self._tensors)
        lenders = {(each.data_ptr(), each.nbytes()): each for each in self._memory}
        memory = [lenders.get((each.data_ptr(), each.nbytes()), each) for each in now.current()]
        same_layout = (now.wholes, now.places) == (before.wholes, before.places)
        if not (same_layout and [*map(id, memory)] == [*map(id, self._memory)]):
            self.may_have_changed = True
            self._host_loans.clear()  # As with any tensor that is given other memory.
        self.storages = now
        return memory

    def _keep(self, vectors: list[Any]) -> None:
        if all(each() is None for each in self._host_loans.values()):
            is_large = sum(self.storages.sizes) >= _LEAST_COMPRESSED_BYTES
            compress = is_large if self._compress == "auto" else bool(self._compress)
            (stash := sc.stash(vectors, compress=compress)).wait()
            self._stash, self._host = stash, []
        elif self.may_have_changed:
            sc.copy_tree(self.storages.as_vectors(self._host), vectors).wait()
        self.may_have_changed = False
        self.edition += 1

    def on_host(self, tensor: Any) -> Any:
        """A tensor over its values on the host. A change to that takes effect."""
        if inner := inner_tensors(tensor):
            parts = {name: self.on_host(each) for name, each in inner.items()}
            names, context = tensor.__tensor_flatten__()
            parts = {name: getattr(tensor, name) for name in names} | parts
            return tensor.__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
        if self._stash:
            host = self.storages.allocate("cpu")
            self._stash.restore(out=self.storages.as_vectors(host)).result()
            stash, self._stash, self._host = self._stash, None, host
            self.edition += 1
            stash.close()
        pairs = zip(self.storages.tensors, self.storages.places, strict=True)
        number, view = next(place for each, place in pairs if each is tensor)
        if (loan := self._host_loans.get(number, lambda: None)()) is None:
            self._host_loans[number] = weakref.ref(loan := _lend(self._host[number]))
        return view.over(loan)

    def close(self, device: Any) -> None:
        """Gives the tensors their own memory on the device, and their own classes."""
        if self.in_use:
            self.put_away(even_if_shared=True)
        memory = self.storages.allocate(device)
        if upload := self.copy_to(self.storages.as_vectors(memory)):
            upload.result()
        self.storages.give(memory)
        self._tensors, self.storages = [], Storages([])  # The module may replace them.
        stash, self._stash, self._host = self._stash, None, []
        if stash:
            stash.close()
