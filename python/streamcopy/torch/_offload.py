"""`offload`."""

import functools
import numbers
import time
import traceback
import weakref
from collections.abc import Iterable
from typing import Any, Literal, Self

import torch

import streamcopy as sc
from streamcopy import _core
from streamcopy._interop.torch_storages import plainly
from streamcopy.torch._arrangement import Arrangement, Options, nbytes_on_gpu
from streamcopy.torch._devices import current_gpu, is_capturing
from streamcopy.torch._forward import forwards_in, free_slots, watch_pytorch
from streamcopy.torch._layers import move
from streamcopy.torch._weights import Weights

_homes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For each module that was passed to `offload`, the device that it came from."""


@functools.cache
def _link_bytes_a_second(device: int) -> float:
    stream, src = sc.Stream(device), sc.pinned_empty(16 << 20)
    dst, seconds = sc.device_empty(src.nbytes, stream=stream), []
    for _ in range(3):
        start = time.perf_counter()
        sc.copy(dst, src, stream).wait()
        seconds.append(time.perf_counter() - start)
    return float(src.nbytes / min(seconds))


class Offload:
    """A module's offloaded layers, from `offload`. They stay so until `close()`, kept or not."""

    def __init__(self, module: Any, home: Any) -> None:
        self._module, self._home = module, home

    def _layers(self) -> dict[Weights, Any]:
        forwards = forwards_in(self._module).values() if self._module is not None else ()
        return {e.weights: e.weights.values for e in forwards if e.weights and e.weights.values}

    @property
    def nbytes(self) -> int:
        """The size of the offloaded weights, with those that are compressed on the GPU."""
        return sum(each.tensor_nbytes for each in self._layers().values())

    @property
    def host_nbytes(self) -> int:
        """The host memory that they take."""
        return sum(each.host_nbytes for each in self._layers().values())

    def __repr__(self) -> str:
        if self._module is None:
            return "<Offload, closed>"
        layers = self._layers()
        stashed = [each for each in layers.values() if each.device_nbytes]
        compressed = sum(each.tensor_nbytes for each in stashed)
        slots = {each.owner for each in layers}
        seconds = sum(
            values.host_nbytes / _link_bytes_a_second(values.device.index or 0)
            for weights, values in layers.items()
            if weights.slot_nbytes and values.host_nbytes
        )
        return (
            f"<Offload: {nbytes_on_gpu(self._module):,} bytes on the GPU, {compressed:,} "
            f"compressed to {sum(each.device_nbytes for each in stashed):,} on the GPU, "
            f"{self.nbytes - compressed:,} in {self.host_nbytes:,} on the host, and "
            f"{sum(each.nbytes for each in slots):,} for slots; the link takes "
            f"{seconds * 1e3:,.1f} ms a pass>"
        )

    def close(self) -> None:
        """Give the ordinary module back, on the device that it came from.

        If there is no room it raises, and can be called again.
        """
        if (module := self._module) is None:
            return
        free_slots([module])
        forwards = forwards_in(module)
        layers = [each for each, forward in forwards.items() if forward.weights]
        if module not in layers:
            move(module, self._home, layers)
        if self._home.type == "cpu":
            torch.cuda.empty_cache()  # Decompressing needs a little device memory.
        for each, forward in reversed(forwards.items()):
            if forward.slots and forward.weights and self._home != forward.slots.device:
                move(each, self._home, layers)
            forward.remove()
            _core.reclaim_pinned()
        _homes.pop(module, None)
        self._module = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_count(name: str, count: object) -> None:
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"{name} is {count!r}; pass a number of layers")
    if count < 0:
        raise ValueError(f"{name} is {count}; pass zero or more layers")


def _bytes_in(budget: object) -> int | None:
    if budget is None or isinstance(budget, str):
        return budget if budget is None else _core.parse_size(budget, "budget")
    if not isinstance(budget, numbers.Real) or isinstance(budget, bool):
        raise TypeError(f"budget is {budget!r}; pass a number of bytes, or a size such as '20GiB'")
    if not 0 <= float(budget) < 2**63:
        raise ValueError(f"budget is {budget}; pass a number of bytes, or a size such as '20GiB'")
    return int(float(budget))


@plainly
def _home_and_gpu(module: Any) -> tuple[Any, Any]:
    devices = [each.device for each in (*module.parameters(), *module.buffers())]
    if len(gpus := {each for each in devices if each.type == "cuda"}) > 1:
        raise ValueError(
            f"this {type(module).__name__} is on {' and '.join(sorted(map(str, gpus)))}; offload "
            "each GPU's part of it by itself"
        )
    gpu = gpus.pop() if gpus else current_gpu()
    return _homes.get(module) or next(iter(devices), gpu), gpu


def _offload(module: Any, options: Options, is_training: bool) -> Offload:
    home, gpu = _home_and_gpu(module)
    arrangement = Arrangement(module, options, gpu, is_training)
    watch_pytorch()
    offloaded, _homes[module] = Offload(module, home), home
    try:
        arrangement.carry_out(functools.partial(_keep_trainable, module, options))
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They may hold device memory, and views.
        del arrangement
        offloaded.close()
        raise
    return offloaded


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _keep_trainable(module: Any, options: Options) -> None:
    if is_capturing(current_gpu()):
        raise RuntimeError("an offloaded weight needs a gradient; capture it under torch.no_grad()")
    if any(each.slots and each.slots.running for each in forwards_in(module).values()):
        raise RuntimeError(
            "an offloaded weight needs a gradient, and cannot move to the GPU while another layer "
            "runs; turn gradients on outside the layers, or freeze it"
        )
    _offload(module, options, True)


def offload(
    module: Any,
    *,
    budget: int | str | None = None,
    layers: Iterable[Any] | None = None,
    ahead: int = 1,
    resident: int = 0,
    compress: bool | Literal["auto"] = "auto",
) -> Offload:
    """Keep the weights of a module's layers on the host, and the rest on the GPU.

    Each layer is uploaded `ahead` layers before it runs. By default the layers are the members of
    its `ModuleList`s and `Sequential`s. `resident` of them, evenly spread, stay on the GPU. With a
    `budget` of device memory in its place, as many stay as fit, compressed if need be.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module is a {type(module).__name__}; pass a torch.nn.Module")
    _check_count("ahead", ahead)
    _check_count("resident", resident)
    if not isinstance(compress, bool) and compress != "auto":
        raise ValueError(f"compress is {compress!r}; pass True, False or 'auto'")
    if budget is not None and resident:
        raise ValueError("budget chooses which layers are resident; pass one of the two")
    chosen = None if layers is None else [*layers]
    return _offload(module, Options(_bytes_in(budget), chosen, ahead, resident, compress), False)
