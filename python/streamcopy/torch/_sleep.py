"""`sleep`."""

import gc
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch

import streamcopy as sc
from streamcopy import _core
from streamcopy._interop.torch import dense_parts
from streamcopy._interop.torch_storages import plainly
from streamcopy.torch._devices import gpu_type, is_on_gpu, synchronize
from streamcopy.torch._forward import free_slots
from streamcopy.torch._moves import bring_back, hand_over, sleeping_values, without_other_holders
from streamcopy.torch._search import count_graphs
from streamcopy.torch._storages import Storage, inner_tensors, is_dense, parts_of, storages_of
from streamcopy.torch._values import Values
from streamcopy.torch._watching import is_away, mark_of, watch_wrappers

# One part is pinned while the one before it is being downloaded.
_PART_BYTES = 512 << 20


def _members(thing: Any) -> Iterable[Any]:
    if isinstance(thing, torch.Tensor):
        return [thing.grad] if thing.is_leaf else []
    if isinstance(thing, Mapping):
        return thing.values()
    if isinstance(thing, torch.optim.Optimizer):  # Its parameters are its model's, which may stay.
        inner = (each for each in vars(thing).values() if isinstance(each, torch.optim.Optimizer))
        return [thing.state, *inner]
    return thing if isinstance(thing, list | tuple) else []


def _tensors_of(owners: Iterable[Any]) -> list[Any]:
    left: list[Any] = []
    for each in owners:
        if isinstance(each, torch.nn.Module):
            left += [*each.parameters(), *each.buffers(), *map(vars, each.modules())]
        elif isinstance(each, torch.optim.Optimizer):
            left.append(each)
        else:
            raise TypeError(f"sleep got a {type(each).__name__}; pass modules and optimizers")
    seen: dict[int, Any] = {}
    for each in left:  # It grows meanwhile.
        if id(each) not in seen:
            seen[id(each)] = each
            left += _members(each)
    return [each for each in seen.values() if isinstance(each, torch.Tensor) and is_on_gpu(each)]


def _in_parts(storages: list[Storage]) -> Iterator[list[Storage]]:
    for device in {each.bytes.device for each in storages}:
        part: list[Storage] = []
        nbytes = 0
        for each in storages:
            if each.bytes.device == device:
                if part and nbytes + each.bytes.nbytes > _PART_BYTES:
                    yield part
                    part, nbytes = [], 0
                part.append(each)
                nbytes += each.bytes.nbytes
        yield part


def _refuse_graphs() -> None:
    if count := count_graphs():
        gc.collect()
    if count and (count := count_graphs()):
        raise RuntimeError(
            f"{count} CUDA graphs are alive, and one that uses these tensors would replay their "
            "old addresses; delete the graphs, or pass ignore_graphs=True and capture any such "
            "graph again after wake()"
        )


def _warn_of_other_layouts(tensors: list[Any]) -> None:
    if staying := [each for each in tensors if not (is_dense(each) or inner_tensors(each))]:
        parts = [found[0].values() if (found := dense_parts(e)) else [e] for e in staying]
        nbytes = sum(each.numel() * each.element_size() for its in parts for each in its)
        warnings.warn(
            f"{nbytes} bytes stay on the GPU, since their tensors are not dense", stacklevel=2
        )


class Asleep:
    """Wakes what `sleep` was given, as the end of a `with` block does. You need not keep it."""

    def __init__(self, tensors: list[Any]) -> None:
        self._tensors, self._values = tensors, sleeping_values(tensors)

    @property
    def host_nbytes(self) -> int:
        """The pinned memory that it takes."""
        return sum(each.host_nbytes for each in self._values)

    def wake(self) -> None:
        """Move the same tensor objects back to the GPU, at new addresses.

        If the device has no room it raises, and can be called again. Once awake, it does nothing.
        """
        if self._tensors:
            try:
                bring_back(self._tensors, self._values)
            except torch.OutOfMemoryError:
                torch.cuda.empty_cache()
                raise
            self._tensors, self._values = [], set()
            _core.reclaim_pinned()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wake()


@plainly
def _fall_asleep(owners: tuple[Any, ...], compress: bool, ignore_graphs: bool) -> Asleep:
    tensors = [*parts_of(_tensors_of(owners))]
    awake = [e for e in tensors if not is_away(e) and not getattr(mark_of(e), "layer", None)]
    for device in {each.device for each in awake}:
        synchronize(device)  # Any stream may be using them.
    _core.reclaim_pinned()
    _warn_of_other_layouts(awake)
    lock, taken = threading.RLock(), []
    for storages in _in_parts(without_other_holders(storages_of(awake), "GPU")):
        values = Values(storages, lock)
        taken.append((storages, values, values.take(storages, "host" if compress else None, False)))
    if taken and not ignore_graphs:
        _refuse_graphs()  # Only now, since the search takes as long as a download of gigabytes.
    for storages, values, transfer in taken:
        transfer.wait()
        hand_over(storages, values)
    watch_wrappers(tensors)
    return Asleep(tensors)


def sleep(
    *modules_and_optimizers: Any, compress: bool = False, ignore_graphs: bool = False
) -> Asleep:
    """Move their tensors' values to the host, and free that device memory for other processes.

    That is a module's parameters, gradients, buffers and tensor attributes, an optimizer's state,
    and every tensor that shares memory with those. They stay usable, at the speed of the link. If
    the host has no room, or a CUDA graph is alive, it raises and nothing changes.
    """
    gpu_type()
    asleep = _fall_asleep(modules_and_optimizers, compress, ignore_graphs)
    free_slots([e for e in modules_and_optimizers if isinstance(e, torch.nn.Module)], True)
    torch.cuda.empty_cache()
    sc.trim()
    return asleep
