"""The device memory that offloaded layers take turns in, and the order in which they come."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

import streamcopy as sc
from streamcopy.torch._devices import current_stream
from streamcopy.torch._storages import View
from streamcopy.torch._weights import Weights

_ALIGNMENT = 512  # That of PyTorch's allocator. Libraries choose their kernels by it.


def _offsets(weights: Weights) -> list[int]:
    """Of each storage in a slot, and of their end."""
    padded = (each + -each % _ALIGNMENT for each in weights.storages.sizes)
    return [*itertools.accumulate(padded, initial=0)]


class Order:
    """Foresees the next layers, by what followed the last two when they last ran."""

    def __init__(self, layers: Sequence[Weights]) -> None:
        self._next: dict[object, Weights] = dict(
            zip(layers, [*layers[1:], *layers[:1]], strict=True)
        )
        self._last_two: tuple[Weights | None, Weights | None] = None, None

    def note(self, running: Weights) -> None:
        if (last := self._last_two[1]) is not running:
            self._next[self._last_two] = self._next[last] = running
            self._last_two = last, running

    def coming(self, count: int) -> list[Weights]:
        found: list[Weights] = []
        pair = self._last_two
        for _ in range(count):
            found.append(self._next.get(pair) or self._next[pair[1]])
            pair = pair[1], found[-1]
        return found


class _Slot:
    def __init__(self, nbytes: int, device: Any) -> None:
        self.bytes = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.weights: Weights | None = None
        self.edition = 0
        self.memory: list[Any] = []
        self.upload: sc.Upload | None = None
        self._divisions: dict[tuple[View, ...], tuple[list[Any], list[Any]]] = {}

    def has(self, weights: Weights) -> bool:
        return self.weights is weights and (weights.in_use or self.edition == weights.edition)

    def fill(self, weights: Weights) -> None:
        self.make_current_stream_wait()
        self.weights = None
        self.memory, vectors = self._divided_for(weights)
        self.upload = weights.copy_to(vectors)
        self.weights, self.edition = weights, weights.edition

    def _divided_for(self, weights: Weights) -> tuple[list[Any], list[Any]]:
        """Its parts as storages and as vectors. Layers that are alike get the same ones."""
        if (key := tuple(weights.storages.wholes)) not in self._divisions:
            whole = self.bytes.untyped_storage()
            places = zip(_offsets(weights), weights.storages.sizes, strict=False)
            memory = [whole[offset : offset + nbytes] for offset, nbytes in places]
            self._divisions[key] = memory, weights.storages.as_vectors(memory)
        return self._divisions[key]

    def make_current_stream_wait(self) -> None:
        if self.upload:
            self.upload.result()
            self.upload = None


class Slots:
    """There are `count`, and more only while more layers than one are in use."""

    def __init__(self, layers: Sequence[Weights], count: int, device: Any) -> None:
        self._nbytes = max((_offsets(each)[-1] for each in layers), default=0)
        self._count, self._device = min(count, len(layers)), device
        self._slots = [_Slot(self._nbytes, device) for _ in range(self._count)]
        self._stream = current_stream(device)

    def follow_current_stream(self) -> None:
        """Uploads follow only the current stream, so that must follow the last one."""
        if (stream := current_stream(self._device)) != self._stream:
            stream.wait_stream(self._stream)
            self._stream = stream
            for each in self._slots:
                each.bytes.record_stream(stream)

    def bring(self, weights: Weights, coming: Sequence[Weights]) -> None:
        """Puts `weights` in use on the current stream, and starts the uploads of the others."""
        wanted = [weights, *(each for each in coming if each.is_stashed)]
        first, *_ = [self._slot_for(each, wanted) for each in wanted]
        if not weights.in_use:
            first.make_current_stream_wait()
            weights.use(first.memory)
        for each in self._spare(wanted)[: max(len(self._slots) - self._count, 0)]:
            self._slots.remove(each)

    def _spare(self, wanted: Sequence[Weights]) -> list[_Slot]:
        def is_needed(slot: _Slot, its: Weights | None) -> bool:
            return its is not None and slot.has(its) and (its.in_use or its in wanted)

        return [each for each in self._slots if not is_needed(each, each.weights)]

    def _slot_for(self, weights: Weights, wanted: Sequence[Weights]) -> _Slot:
        for each in self._slots:
            if each.has(weights):
                return each
            if each.weights is weights:
                each.weights = None
        self._nbytes = max(self._nbytes, _offsets(weights)[-1])
        slot = next(iter(self._spare(wanted)), None)
        if slot is None or len(slot.bytes) < self._nbytes:
            self._slots = [each for each in self._slots if each is not slot]
            self._slots.append(slot := _Slot(self._nbytes, self._device))
        slot.fill(weights)
        return slot
