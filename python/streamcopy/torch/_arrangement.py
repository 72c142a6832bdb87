"""Choosing a place for each of a module's layers, and moving them there one at a time."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

import streamcopy as sc
from streamcopy import _core
from streamcopy._interop.torch_storages import call_plainly, plainly, within
from streamcopy.torch._budget import Budget, Layer, Place, count_slots
from streamcopy.torch._forward import Forward, forwards_in, free_slots
from streamcopy.torch._layers import (
    find_layers,
    is_table,
    most_rows_in_place,
    move,
    without_trainable,
)
from streamcopy.torch._moves import bring_back, sleeping_values
from streamcopy.torch._slots import Slots
from streamcopy.torch._storages import nbytes_of, parts_of
from streamcopy.torch._values import CODED_TYPES
from streamcopy.torch._watching import is_away
from streamcopy.torch._weights import Weights

_LEAST_SHRINKING_BYTES = 64 << 10  # A stash compresses no smaller array.
# Trainable weights stay from the start if the frozen ones are this many times as large, as in LoRA.
_FROZEN_TO_TRAINABLE = 16


class Options(NamedTuple):
    budget: int | None
    layers: list[Any] | None
    ahead: int
    resident: int
    compress: bool | str


def _tensors_of(module: Any) -> list[Any]:
    return [*module.parameters(), *module.buffers()]


def _at(places: Iterable[Any]) -> list[Any]:
    return [getattr(*each) for each in places]


@plainly
def nbytes_on_gpu(module: Any) -> int:
    return nbytes_of(each for each in parts_of(_tensors_of(module)) if not is_away(each))


@plainly
def _wake(tensors: Iterable[Any]) -> None:
    parts = [*parts_of(tensors)]
    bring_back(parts, sleeping_values(parts))


class Arrangement:
    """Making one raises if the model cannot be arranged so, and moves nothing."""

    @plainly
    def __init__(self, module: Any, options: Options, device: Any, is_training: bool) -> None:
        self._module, self._options, self._device = module, options, device
        found = find_layers(module, options.layers, options.budget is not None)
        if not found and options.budget is None:
            raise ValueError(
                f"this {type(module).__name__} has no layers with weights of their own; pass them "
                "as layers, which by default are the members of its ModuleLists and Sequentials"
            )
        tensors = [each for places in found.values() for each in _at(places)]
        trainable = [each for each in tensors if each.requires_grad]
        if is_training or nbytes_of(trainable) * _FROZEN_TO_TRAINABLE < nbytes_of(tensors):
            found = without_trainable(found)
        resident = min(options.resident, len(found))
        staying = {i * len(found) // resident for i in range(resident)}
        self._places = dict(each for i, each in enumerate(found.items()) if i not in staying)
        self._modules = {self._describe(each): each for each in self._places}
        self._weights: dict[Any, Weights] = {}
        self._budget = None if options.budget is None else self._make_budget(options.budget)
        self._check_room(trainable if is_training else [])

    def _describe(self, module: Any) -> Layer:
        tensors, compress = [*parts_of(_at(self._places[module]))], self._options.compress
        coded_bytes = nbytes_of(each for each in tensors if each.dtype in CODED_TYPES)
        return Layer(
            nbytes_of(tensors),
            is_table(module) and compress is not True,
            compress is not False and coded_bytes >= _LEAST_SHRINKING_BYTES,
            self._depth_of(module),
        )

    def _depth_of(self, module: Any) -> int:
        inner = max(map(self._depth_of, module.children()), default=0)
        return inner + (module in self._places and not is_table(module))

    def _make_budget(self, nbytes: int) -> Budget:
        if any(map(nn.parameter.is_lazy, tensors := _tensors_of(self._module))):
            raise ValueError(
                "a budget needs the sizes of the lazy layers; run the model once first"
            )
        layers = [*self._modules]
        other_nbytes = nbytes_of(parts_of(tensors)) - sum(each.nbytes for each in layers)
        return Budget(nbytes, other_nbytes, layers, self._options.ahead)

    def _check_room(self, trainable: list[Any]) -> None:
        budget, fault = self._options.budget, None
        if self._budget and budget is not None and budget < (least := self._budget.least()):
            fault = (
                f"budget is {budget} bytes, but this {type(self._module).__name__} needs at least "
                f"{least} ({math.ceil(least / 2**20)}MiB); pass that much, or smaller layers"
            )
        elif not self._budget:
            try:
                nbytes = nbytes_of(filter(is_away, parts_of(trainable)))
                torch.empty(nbytes, dtype=torch.uint8, device=self._device)
            except torch.OutOfMemoryError:
                fault = f"there is no room for their {nbytes} bytes"
        if fault and not trainable:
            raise ValueError(fault)
        if fault:
            known = {*map(id, trainable)}
            names = [name for name, each in self._module.named_parameters() if id(each) in known]
            listed = ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
            raise torch.OutOfMemoryError(
                f"the offloaded weights {listed} need a gradient, so they must stay on the GPU. "
                "Run the model under torch.no_grad(), or freeze them with requires_grad_(False), "
                f"as {fault}"
            )

    def _remove_earlier(self, modules: Iterable[Any]) -> None:
        for each in reversed([*modules]):
            if earlier := self._earlier.pop(each, None):
                earlier.remove()

    def _move(self, layer: Layer, place: Place) -> None:
        module, compress = self._modules[layer], self._options.compress
        if not (weights := self._weights.get(module)):
            self._remove_earlier(
                e for e in module.modules() if e is module or e not in self._places
            )
            places = self._places[module]
            _wake(_at(places))
            move(module, self._device, self._places)
            most_rows = call_plainly(most_rows_in_place, module, places)
            weights = self._weights[module] = Weights(places, self._slots, most_rows)
            Forward(module, self._slots, weights)
        if self._budget and not self._budget.compresses_on_host:
            compress = False
        within(self._slots.lock, call_plainly, weights.keep_on, place, compress)
        layer.gpu_nbytes = call_plainly(weights.gpu_nbytes)
        layer.place = "device" if weights.values and weights.values.device_nbytes else "host"
        if self._budget:
            torch.cuda.empty_cache()  # Our own pool needs the room.

    def carry_out(self, keep_trainable: Callable[[], None]) -> None:
        module, self._slots = self._module, Slots(self._device, keep_trainable)
        self._earlier = forwards_in(module)
        free_slots([module])
        if self._budget:
            self._budget.spend(self._move)
        else:
            for each in reversed(self._modules):
                self._move(each, "host")
        self._remove_earlier(module.modules())
        with_layers = {*self._weights}
        for each in reversed([*module.modules()]):
            if each not in with_layers and not with_layers.isdisjoint(each.children()):
                Forward(each, self._slots, None)
                with_layers.add(each)
        _wake(_tensors_of(module))
        for each in module, *self._places:
            if each not in self._weights:
                move(each, self._device, self._weights)
        if self._budget:
            torch.cuda.empty_cache()
            sc.trim()
        count = count_slots([each for each in self._modules if each.place], self._options.ahead)
        layers = [self._weights[each] for each in self._places if each in self._weights]
        self._slots.allocate(layers, count, min(self._options.ahead, max(count - 1, 0)))
        _core.reclaim_pinned()
