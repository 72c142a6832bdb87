"""What autograd saves of an offloaded layer's frozen weights: their place, and not their values."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from streamcopy._interop.torch_internals import unseen_by_dynamo
from streamcopy._interop.torch_storages import (
    backward_number,
    call_plainly,
    other_holders,
    outer_saved_tensor_hooks,
    plainly,
    within,
)
from streamcopy.torch._saved import Saved
from streamcopy.torch._storages import View, as_bytes, dtype_of, is_dense
from streamcopy.torch._watching import mark_of
from streamcopy.torch._weights import Weights

_LEAST_CAST_ELEMENTS = 16384


class _SavedWeight(Saved):
    """The backward pass gets a copy, since the slot is filled again while that may be in use."""

    def __init__(self, weights: Weights, number: int, tensor: Any) -> None:
        super().__init__(tensor)
        self._parameter = tensor if self._tensor is tensor else None
        self._let_go_of_memory()
        self._place, self._view = (weights, weights.values, number), View.of(tensor)

    @plainly
    def unpack(self) -> Any:
        super().unpack()
        if self._parameter is not None and not mark_of(self._parameter):
            return self._parameter
        part, view = self._view.cut_out()
        slots = self._place[0].owner
        memory = within(slots.lock, slots.read, *self._place, part)
        return memory.view(view.dtype).as_strided(view.shape, view.strides, view.offset)


def _bits(tensor: Any) -> Any:
    return as_bytes(tensor.untyped_storage())


def _sums(cast: Any) -> Any:
    """Those of its rows and its columns, so a change to the weight is very likely to show."""
    rows = _bits(cast).view(torch.int16).view(len(cast), -1)
    return torch.cat([rows.sum(each, dtype=torch.int16) for each in (0, 1)])


class _SavedCast(Saved):
    """It has the size of a weight in another dtype, so it may be what autocast made of that."""

    _weight: _SavedWeight | None = None

    def find_among(self, weights: Weights, tensors: list[Any]) -> None:
        if other_holders(self._tensor)[0]:
            return
        for each in tensors:
            cast, number = each.to(self._tensor.dtype), weights.number_of(each)
            if number is not None and torch.equal(_bits(cast), _bits(self._tensor)):
                self._view, self._sums = View.of(self._tensor), _sums(cast)
                self._weight = _SavedWeight(weights, number, each.data)
                self._let_go_of_memory()
                return

    @plainly
    def unpack(self) -> Any:
        kept = super().unpack()
        if not self._weight:
            return kept
        cast = self._weight.unpack().to(self._view.dtype)
        if not torch.equal(_sums(cast), self._sums):
            raise RuntimeError(
                "an offloaded weight has changed since the forward pass, and streamcopy did not "
                "keep autocast's copy of it; change it after the backward pass"
            )
        return self._view.over(cast.untyped_storage())


class _Hooks:
    """Every other tensor goes to the hooks that were there before, such as a checkpoint's."""

    def __init__(self, weights: Weights, saves_copies: bool) -> None:
        self._weights, self._saves_copies = weights, saves_copies
        self._outer = outer_saved_tensor_hooks()
        self._dtypes = {*map(dtype_of, weights.tensors)}
        self._casts: list[tuple[_SavedCast, list[Any]]] = []

    @unseen_by_dynamo
    def _pack(self, tensor: Any) -> Callable[[], Any]:
        if not tensor.requires_grad and (saved := call_plainly(self._as_weight, tensor)):
            if not self._saves_copies:
                return saved.unpack
            tensor = saved.unpack()
        if self._outer:
            return partial(self._outer[1], self._outer[0](tensor))
        return Saved(tensor).unpack

    def _as_weight(self, tensor: Any) -> Saved | None:
        if (number := self._weights.number_of(tensor)) is not None:
            return _SavedWeight(self._weights, number, tensor) if is_dense(tensor) else None
        if type(tensor) is not Tensor or not tensor.is_floating_point() or self._saves_copies:
            return None
        if {tensor.dtype} == self._dtypes or tensor.itemsize == 1 or not is_dense(tensor):
            return None
        count = tensor.untyped_storage().nbytes() / tensor.itemsize
        alike = [e for e in self._weights.tensors if e.numel() == count and e.dtype != tensor.dtype]
        if not alike or count < _LEAST_CAST_ELEMENTS:
            return None
        self._casts.append((saved := _SavedCast(tensor), alike))
        return saved

    @unseen_by_dynamo
    def run(self, forward: Callable[[], Any]) -> Any:
        try:
            result = within(saved_tensors_hooks(self._pack, operator.call), forward)
            for saved, alike in self._casts if backward_number() < 0 else ():
                call_plainly(saved.find_among, self._weights, alike)
            return result
        finally:
            self._casts.clear()


@unseen_by_dynamo
def run_with_gradients(weights: Weights, forward: Callable[[], Any], saves_copies: bool) -> Any:
    """A backward pass inside the layer has to run on this thread, which has the lock."""
    hooks = call_plainly(_Hooks, weights, saves_copies)
    return within(torch.autograd.set_multithreading_enabled(False), hooks.run, forward)
