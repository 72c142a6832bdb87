"""Which tensors lie in which storages, and putting them over other storages.

A subclass may override any attribute, so this asks `torch.Tensor`. Call it `plainly`.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from streamcopy._interop.torch_internals import base_of
from streamcopy._interop.torch_storages import (
    is_held_by_python_alone,
    other_holders,
    storage_id,
    within,
)
from streamcopy.torch._search import instances_of

ALIGNMENT = 512  # That of PyTorch's allocator. Libraries choose their kernels by it.

dtype_of, set_data = Tensor.dtype.__get__, Tensor.data.__set__


class View(NamedTuple):
    """A tensor's place in its storage."""

    dtype: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "View":
        place = Tensor.storage_offset(tensor), Tensor.size(tensor), Tensor.stride(tensor)
        return cls(dtype_of(tensor), *place)

    def cut_out(self) -> tuple[slice, "View"]:
        """The bytes of the storage that it spans, and its place among those, aligned as it is."""
        size, steps = self.dtype.itemsize, zip(self.shape, self.strides, strict=True)
        count = sum((n - 1) * stride for n, stride in steps) + 1 if all(self.shape) else 0
        offset = self.offset % (ALIGNMENT // size)
        part = slice((self.offset - offset) * size, (self.offset + count) * size)
        return part, self._replace(offset=offset)

    def over(self, storage: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self[1:])


def as_bytes(storage: Any) -> Any:
    """All of a storage, as a tensor. We keep this and not the storage, to count who else has it."""
    return View(torch.uint8, 0, (storage.nbytes(),), (1,)).over(storage)


def data_over(memory: Any, tensor: Any) -> Any:
    """What the tensor would be in those bytes. Unlike `set_`, it takes a storage that raises."""
    dtype, offset, shape, strides = View.of(tensor)
    whole = memory[: memory.nbytes - memory.nbytes % dtype.itemsize]
    mode = torch.inference_mode(Tensor.is_inference(tensor))  # It breaks if its data differs.
    return within(mode, lambda: whole.view(dtype).as_strided(shape, strides, offset).detach())


def set_all_data(tensors: Iterable[Any], data: Iterable[Any]) -> None:
    """It runs no Python code, so an interrupt finds all of them changed or none."""
    deque(map(set_data, tensors, data), 0)


def is_dense(tensor: Any) -> bool:
    """Whether its values are just what a `View` finds in its storage."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def inner_tensors(tensor: Any) -> list[Any]:
    """Those that a wrapper is made of."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [each for name in names if torch.is_tensor(each := getattr(tensor, name))]


def parts_of(tensors: Iterable[Any]) -> Iterator[Any]:
    """Each of them, and all that it wraps."""
    for each in tensors:
        yield each
        yield from parts_of(inner_tensors(each))


def nbytes_of(tensors: Iterable[Any]) -> int:
    """The device memory that the dense ones take."""
    dense = (each for each in tensors if not is_lazy(each) and is_dense(each))
    sizes = {storage_id(each): Tensor.untyped_storage(each).nbytes() for each in dense}
    return sum(each + -each % ALIGNMENT for each in sizes.values())


class Storage:
    """A storage, and the tensors that are known to lie in it."""

    def __init__(self, memory: Any) -> None:
        self.bytes = memory
        self.tensors: dict[int, Any] = {}

    @property
    def has_other_holders(self) -> bool:
        return other_holders(self.bytes)[0] > len(self.tensors)

    def add(self, tensor: Any) -> None:
        for each in tensor, base_of(tensor):
            if storage_id(each) == storage_id(self.bytes):
                self.tensors[id(each)] = each

    def point_at(self, memory: Any) -> None:
        tensors = self.tensors.values()
        set_all_data(tensors, [data_over(memory, each) for each in tensors])


def storages_of(tensors: Iterable[Any], known: Iterable[Any] | None = None) -> list[Storage]:
    """One for each of the `known` tensors of bytes, or else for each that the tensors have."""
    found = {storage_id(each): Storage(each) for each in known or ()}
    for each in filter(is_dense, tensors):
        key = storage_id(each)
        if known is None and key not in found and Tensor.untyped_storage(each).nbytes():
            found[key] = Storage(as_bytes(Tensor.untyped_storage(each)))
        if key in found:
            found[key].add(each)
    return [*found.values()]


def add_other_tensors(storages: Iterable[Storage]) -> None:
    """Adds those that only Python holds. Code in C++ that holds one may have kept its address."""
    wanted = {storage_id(each.bytes): each for each in storages if each.has_other_holders}
    batches = instances_of(Tensor)
    while wanted and (batch := next(batches, None)) is not None:
        for each in batch:
            storage = wanted.get(storage_id(each))
            is_new = storage and each is not storage.bytes and is_held_by_python_alone(each)
            if storage and is_new and is_dense(each):
                storage.add(each)
        wanted = {key: each for key, each in wanted.items() if each.has_other_holders}
