"""`sleep`."""

import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn, Self

import torch

import streamcopy as sc
from streamcopy.torch._devices import is_on_gpu, outside_autograd
from streamcopy.torch._storages import Storages, can_be_taken, is_away


def _tensors_in(value: object) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
        if value.is_leaf and value.grad is not None:
            yield value.grad
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)


def _tensors_of(owner: object) -> Iterator[Any]:
    """An optimizer's parameters are its model's, which may be meant to stay awake."""
    if isinstance(owner, torch.optim.Optimizer):
        return _tensors_in(owner.state)
    if not isinstance(owner, torch.nn.Module):
        raise TypeError(f"sleep got a {type(owner).__name__}; pass modules and optimizers")
    return _tensors_in([vars(each) for each in owner.modules()])


def _refuse_use(*_: object) -> NoReturn:
    raise RuntimeError("this is asleep, and its values are on the host; call wake() first")


class _OnOneGpu:
    """The sleeping tensors of one device."""

    def __init__(self, tensors: list[Any], compress: bool) -> None:
        self.device, self._storages = tensors[0].device, Storages(tensors)
        self.stash = sc.stash(
            self._storages.as_vectors(self._storages.current()), compress=compress
        )
        self.shared: list[Any] = [None] * len(self._storages.wholes)
        """The storages that other tensors keep on the device, and None for the rest."""

    def fall_asleep(self) -> None:
        watches = [*map(weakref.ref, self._storages.current())]
        # So that an autograd graph which has saved one raises too.
        torch.autograd.graph.increment_version(self._storages.tensors)
        self._storages.take(_refuse_use)
        self.shared = [each() for each in watches]

    def allocate(self) -> list[Any]:
        pairs = zip(self._storages.sizes, self.shared, strict=True)
        return [
            torch.UntypedStorage(nbytes, device=self.device) if kept is None else None
            for nbytes, kept in pairs
        ]

    def restore(self, fresh: list[Any]) -> sc.Upload:
        return self.stash.restore(out=self._storages.as_vectors(fresh))

    def wake(self, fresh: list[Any]) -> None:
        pairs = zip(fresh, self.shared, strict=True)
        self._storages.give([kept if each is None else each for each, kept in pairs])


class Asleep:
    """Keeps the values of what `sleep` was given. The end of a `with` block wakes them too."""

    def __init__(self, devices: list[_OnOneGpu], optimizers: list[Any]) -> None:
        self._devices, self._lock = devices, threading.Lock()
        # A step would count itself before it came to a sleeping tensor.
        self._hooks = [each.register_step_pre_hook(_refuse_use) for each in optimizers]

    @property
    def host_nbytes(self) -> int:
        """The pinned memory that it takes."""
        return sum(each.stash.host_nbytes for each in self._devices)

    def wake(self) -> None:
        """Give the same tensor objects their values, at new addresses, and free the host memory.

        If the device has no room it raises, and can be called again. Once awake, it does nothing.
        """
        with self._lock, outside_autograd():
            fresh = []
            try:
                fresh = [each.allocate() for each in self._devices]
                for upload in [*map(_OnOneGpu.restore, self._devices, fresh)]:
                    upload.result()
                    upload.wait()
            except BaseException:
                fresh.clear()  # The traceback would keep the memory.
                torch.cuda.empty_cache()
                raise
            for each, memory in zip(self._devices, fresh, strict=True):
                each.wake(memory)
            while self._hooks:
                self._hooks.pop().remove()
            woken, self._devices = self._devices, []
            for each in woken:
                each.stash.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wake()


def sleep(*modules_and_optimizers: Any, compress: bool = False) -> Asleep:
    """Move their tensors' values to the host, and free that device memory for other processes.

    That is a module's parameters, gradients, buffers and tensor attributes, and an optimizer's
    state. Using one raises until `wake()`. If the host has no room it raises, and nothing changes.
    """
    found = {id(each): each for owner in modules_and_optimizers for each in _tensors_of(owner)}
    if any(map(is_away, found.values())):
        raise ValueError("a tensor is asleep or offloaded already; wake() or close() that first")
    by_device: dict[Any, list[Any]] = {}
    staying = 0
    for each in filter(is_on_gpu, found.values()):
        if can_be_taken(each):
            by_device.setdefault(each.device, []).append(each)
        else:
            staying += 1
    optimizers = [each for each in modules_and_optimizers if not isinstance(each, torch.nn.Module)]
    with outside_autograd(), ExitStack() as on_failure:
        devices = _stash_all(by_device, compress)
        asleep = on_failure.enter_context(Asleep(devices, optimizers))
        for each in devices:
            each.fall_asleep()
        _warn_of_what_stays(staying, [kept for each in devices for kept in each.shared])
        torch.cuda.empty_cache()
        sc.trim()
        on_failure.pop_all()
    return asleep


def _stash_all(by_device: dict[Any, list[Any]], compress: bool) -> list[_OnOneGpu]:
    devices = []
    with ExitStack() as on_failure:
        for device, tensors in by_device.items():
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # Any stream may be using them.
            devices.append(_OnOneGpu(tensors, compress))
            on_failure.callback(devices[-1].stash.close)
        for each in devices:
            each.stash.wait()
        on_failure.pop_all()
    return devices


def _warn_of_what_stays(not_dense: int, shared: list[Any]) -> None:
    if nbytes := sum(each.nbytes() for each in shared if each is not None):
        warnings.warn(
            f"{nbytes} bytes stay on the GPU, since other tensors share them, such as those of a "
            "state_dict() or an autograd graph; drop those before sleep",
            stacklevel=3,
        )
    if not_dense:
        warnings.warn(
            f"{not_dense} tensors stay on the GPU, since they are not dense", stacklevel=3
        )
