"""The device memory that offloaded layers take turns in."""

import math
import sys
import threading
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch

import streamcopy as sc
from streamcopy import _core
from streamcopy._interop.torch_storages import (
    after_backward,
    backward_number,
    call_plainly,
    within,
)
from streamcopy.torch._devices import current_stream, device_bytes, synchronize
from streamcopy.torch._order import Order
from streamcopy.torch._slot import Changes, Slot
from streamcopy.torch._values import Values
from streamcopy.torch._weights import Weights

_used_at = attrgetter("used_at")


class Slots:
    """A layer keeps the slot that it first ran in. Call the methods `plainly`, with the lock."""

    def __init__(self, device: Any, keep_trainable: Callable[[], None]) -> None:
        self.device, self.lock = device, threading.RLock()
        self.keep_trainable = keep_trainable
        """Offloads the model again, but for the weights that need a gradient."""
        self.running: dict[Weights, Slot | None] = {}
        """A layer that runs in place has no slot."""
        self._own: dict[Weights, int] = {}
        self._changes: Changes | None = None
        self._guarded: set[Weights] = set()
        self._with_losses: set[Weights] = set()
        self._last_read: object = None
        self._runs, self._awaits_backward = 0, False
        self._set_layers([], 0, 0)

    def _set_layers(self, layers: list[Weights], count: int, ahead: int) -> None:
        self._layers, self._ahead = layers, ahead
        self._forward_order, self._backward_order = Order(layers), Order(layers[::-1])
        self._slots = [Slot(self.device) for _ in range(count)]
        self.counts_rows = any(0 <= each.most_rows_in_place < math.inf for each in layers)

    def _nbytes(self) -> int:
        return max((each.slot_nbytes for each in self._layers), default=0)

    @property
    def nbytes(self) -> int:
        return sum(each.bytes.nbytes for each in self._slots if each.bytes is not None)

    def allocate(self, layers: list[Weights], count: int, ahead: int) -> None:
        """Takes all that a pass needs."""
        self._set_layers(layers, count, ahead)
        if nbytes := self._nbytes():
            for each in self._slots:
                each.bytes = device_bytes(nbytes, self.device)
            sums = device_bytes(16, self.device)
            _core.save_changes(current_stream(self.device), each.bytes[:16], sums)  # It loads.
        for weights in self._layers:
            if weights.values and weights.values.stash:
                self._changes_for(weights.values)

    def free(self, with_stashes: bool = False) -> None:
        """The next pass allocates the slots again, and brings the stashes back to the device."""
        self._save_changes()
        self.end_guards()
        for slot in self._slots:
            if slot not in self.running.values():
                slot.bytes = slot.weights = None
        for weights in self._layers:
            if weights not in self.running:
                weights.forget()
        for weights in self._layers if with_stashes else ():
            if weights not in self.running and weights.values and weights.values.device_nbytes:
                weights.values.move_stash("host")
        self._changes = None
        synchronize(self.device)

    def note_loss(self, weights: Weights) -> None:
        """`half()` gives each layer new tensors, which leave the GPU when the next gets its own."""
        for each in self._with_losses - self.running.keys() - {weights}:
            each.review()
        self._with_losses = {weights}

    def _changes_for(self, values: Values) -> Changes:
        if not self._changes or len(self._changes.bytes) < values.nbytes:
            largest = max(its.nbytes for each in self._layers if (its := each.values) and its.stash)
            self._changes = Changes(largest)
        return self._changes

    def _save_changes(self) -> None:
        if self._changes:
            self._changes.save()

    def _slot_for(self, weights: Weights, taken: list[Slot | None]) -> Slot | None:
        """A stash on the device takes the slot that was just used, as no upload is under way."""
        if (own := self._own.get(weights)) is not None:
            return None if self._slots[own] in taken else self._slots[own]
        free = sorted((each for each in self._slots if each not in taken), key=_used_at)
        unused = free[-1:] if weights.stash_place == "device" else free
        return next(iter([each for each in free if each.has(weights)] or unused), None)

    def _add_slot(self) -> Slot:
        self._slots.append(slot := Slot(self.device))
        return slot

    def _fill(self, slot: Slot, weights: Weights, values: Values) -> None:
        slot.weights = None
        if slot.bytes is None or slot.bytes.nbytes < values.nbytes:
            slot.bytes = device_bytes(self._nbytes(), self.device)
        weights.prepare_for(values, slot.bytes)
        slot.upload(weights, values)
        slot.weights, weights.filled = weights, slot

    def _upload_ahead(self, order: Order[Weights], taken: Any, in_pass: bool, rows: float) -> None:
        left, is_backward = self._ahead, order is self._backward_order
        for weights in order.coming() if left else ():
            if weights is None:
                if is_backward or not self._looks_past_the_pass():
                    return
                in_pass = False
                continue
            values = weights.values
            if not values or values.device_nbytes or weights.runs_in_place(values, rows):
                continue
            slot = self._slot_for(weights, taken)
            if slot and not values.was_used and weights not in self.running:
                taken.append(slot)
                is_needed = not (slot.has(weights) or values.save_changes)
                if is_needed and values.stash and weights.data:
                    self._fill(slot, weights, values)
                elif is_needed and in_pass and weights.can_be_guarded(is_backward):
                    self._guarded.add(weights)
                    weights.end_guard()
                    self._fill(slot, weights, values)
                    weights.guard(values)
            if not (left := left - 1):
                return

    def _looks_past_the_pass(self) -> bool:
        """A backward pass begins with the layers that are in the slots now."""
        return not torch.is_grad_enabled()

    def begin_pass(self) -> None:
        if not self.running and backward_number() < 0:
            self._upload_ahead(self._forward_order, [], True, 0)

    def end_pass(self, is_whole: bool) -> None:
        """A pass inside a backward pass computes activations again, and is a part of that."""
        if backward_number() < 0:
            if is_whole:
                self._forward_order.note(None)
            self.end_guards()

    def end_guards(self) -> None:
        for each in self._guarded - self.running.keys():
            each.end_guard()
        self._guarded.clear()
        self._awaits_backward, self._last_read = False, None

    def _end_backward(self) -> None:
        self._backward_order.note(None)
        self.end_guards()

    def _advance(self, weights: Weights, slot: Slot | None, in_pass: bool, rows: float) -> None:
        """Starts the uploads of the layers that come after that one."""
        order = self._forward_order
        if backward_number() >= 0:
            order, in_pass = self._backward_order, True
            if not self._awaits_backward:
                after_backward(partial(within, self.lock, call_plainly, self._end_backward))
                self._awaits_backward = True
        order.note(weights)
        self._upload_ahead(order, [*self.running.values(), slot], in_pass, rows)

    def _up_to_date(self, weights: Weights) -> Values | None:
        if (values := weights.values) and values.save_changes:
            values.save_changes()
        if (values and values.was_used) or not (weights.is_complete and weights.is_as_we_left_it()):
            weights.review()
            if not self._nbytes():
                self.free()
        if values := weights.values:
            values.was_used = False
            if weights.stash_place == "device" and values.stash and not values.device_nbytes:
                values.move_stash("device")
        return values

    def _bring(self, weights: Weights, values: Values, in_pass: bool, rows: float) -> Slot:
        taken = [*self.running.values()]
        if not (slot := self._slot_for(weights, taken)):
            self._own.pop(weights, None)
            slot = self._slot_for(weights, taken) or self._add_slot()
        self._own[weights] = self._slots.index(slot)
        slot.used_at = self._runs = self._runs + 1
        if not slot.has(weights):
            weights.end_guard()
            self._fill(slot, weights, values)
        self._advance(weights, slot, in_pass, rows)
        slot.join()
        return slot

    def enter(self, weights: Weights, in_pass: bool, rows: float) -> None:
        """Puts the tensors into a slot, unless the layer is to read them in place."""
        if not (values := self._up_to_date(weights)):
            return
        slot = None
        if weights.runs_in_place(values, rows):
            weights.end_guard()
            self._advance(weights, None, in_pass, rows)
        else:
            slot = self._bring(weights, values, in_pass, rows)
            slot.saw_streams = False
            if not (values.stash and weights.has_sums):
                self._take_sums(slot, weights)
        self.running[weights] = slot
        weights.enter(slot is not None)

    def _take_sums(self, slot: Slot, weights: Weights) -> None:
        for memory, sums, _ in weights.checked:
            slot.queue(_core.save_changes, memory, sums)
        weights.has_sums = True

    def note_streams(self) -> None:
        for slot in filter(None, self.running.values()):
            slot.note_streams()

    def leave(self, weights: Weights, will_recur: bool) -> None:
        """Keeps what the layer has changed, and puts its tensors at rest. It may be repeated."""
        if weights not in self.running or not (values := weights.values):
            return
        torch.clear_autocast_cache()  # It would keep a cast of each weight.
        if not (slot := self.running[weights]):
            weights.leave_in_place()
        elif weights.was_used_plainly():
            self._keep_changes(slot, weights, values, slot.saw_streams)
            weights.leave_slot()
            if not values.stash:
                self._keep_for_backward(slot, weights, values)
        else:
            self._leave_with_views(slot, weights, values, will_recur and sys.exception() is None)
        del self.running[weights]

    def _leave_with_views(self, slot: Slot, weights: Weights, values: Values, recurs: bool) -> None:
        self._keep_changes(slot, weights, values, True)
        weights.leave_slot_with_views(values, recurs)

    def _keep_changes(self, slot: Slot, weights: Weights, values: Values, waits: bool) -> None:
        if waits:
            synchronize(self.device)
        if values.stash or values.save_changes:
            self._save_changes()
        if values.stash:
            changes, ((memory, sums, _),) = self._changes_for(values), weights.checked
            check = slot.queue(_core.save_changes, memory, sums, changes.bytes, changes.marks)
            values.save_changes, changes.pending = changes.save, (values, check)
        else:
            weights.filled = None
            for memory, sums, host in weights.checked:
                slot.queue(
                    _core.save_changes, memory, sums, values.pinned if host is None else host
                )

    def _keep_for_backward(self, slot: Slot, weights: Weights, values: Values) -> None:
        """A backward pass uses a layer several times in a row. Its copy is good while guarded."""
        if self._awaits_backward and not values.was_used and weights.can_be_guarded(True):
            self._guarded.add(weights)
            weights.guard(values)
            weights.filled = slot
        else:
            weights.filled = None

    def read(self, weights: Weights, values: Values, number: int, part: slice) -> Any:
        """A copy of some bytes of one of the storages, as they are now."""
        slot = self.running.get(weights)
        if weights.values is values and weights not in self.running and weights.slot_nbytes:
            slot = self._slot_to_read(weights, values)
        if not slot or weights.values is not values or number in weights.in_place:
            values.decompress()
            return values.host[number][part].clone()
        start = values.ranges[number].start
        copy = slot.bytes[start + part.start : start + part.stop].clone()
        slot.queue(sc.keep_alive)
        return copy

    def _slot_to_read(self, weights: Weights, values: Values) -> Slot | None:
        slot = weights.filled
        is_as_last_time = slot and slot.is_joined() and self._last_read == (weights, self._runs)
        if is_as_last_time and slot.has(weights) and not values.was_used:
            return slot  # type: ignore[no-any-return]
        if self._up_to_date(weights) is not values:
            return None
        brought = self._bring(weights, values, False, math.inf)
        self._last_read = weights, self._runs
        if not values.stash:
            self._keep_for_backward(brought, weights, values)
        return brought
