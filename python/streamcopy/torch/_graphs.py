"""Offloaded layers in a CUDA graph.

A graph uses the same slots as other passes, since a layer keeps its addresses. So each replay has
to take its turn, and to be refused once the weights have moved.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch

import streamcopy as sc
from streamcopy import _core
from streamcopy._interop.torch_storages import call_plainly, within
from streamcopy.torch._devices import current_stream, is_capturing
from streamcopy.torch._slot import Slot
from streamcopy.torch._slots import Slots
from streamcopy.torch._values import Values
from streamcopy.torch._weights import Weights

_RECORDINGS = "_streamcopy_recordings"  # A graph's attribute.
_WARM_UP = "its weights have just been used or moved; run one pass just before the capture"


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"streamcopy cannot capture this offloaded layer, since {reason}")


class _RecordedSlot(Slot):
    """A slot as one graph sees it."""

    def __init__(self, real: Slot, side_stream: Any) -> None:
        super().__init__(real.device, real.bytes)
        self.used_at, self._side_stream = real.used_at, side_stream
        self._arrived: Any = None

    def upload(self, weights: Weights, values: Values) -> None:
        self._side_stream.wait_stream(torch.cuda.current_stream(self.device))
        values.upload(weights.slot_bytes, weights.runs, self._side_stream)
        self._arrived = self._side_stream.record_event()

    def join(self) -> None:
        if self._arrived:
            torch.cuda.current_stream(self.device).wait_event(self._arrived)
        self._arrived = None

    def note_streams(self) -> None:
        self.saw_streams = True


class Recording(Slots):
    """The slots as one graph sees them, and what that graph relies on."""

    def __init__(self, real: Slots) -> None:
        vars(self).update(vars(real))
        side_stream = torch.cuda.Stream(real.device, priority=-1)
        self._real, self._slots = real, [_RecordedSlot(each, side_stream) for each in real._slots]
        self._forward_order = copy.copy(real._forward_order)
        self._uses: dict[Weights, tuple[Values, object]] = {}
        self._replay: sc.Transfer | None = None
        self._marks: Any = None
        self._has_changed_weights = False

    def _up_to_date(self, weights: Weights) -> Values | None:
        if torch.is_grad_enabled():
            _refuse("gradients are on; capture it under torch.no_grad()")
        if self._real._changes and self._real._changes.has_any():
            _refuse(_WARM_UP)
        if not (values := weights.values):
            return None
        if not (weights.is_complete and weights.is_as_we_left_it()):
            _refuse(_WARM_UP)
        self._uses[weights] = values, values.stash
        return values

    def _add_slot(self) -> Slot:
        _refuse(_WARM_UP)

    def _fill(self, slot: Slot, weights: Weights, values: Values) -> None:
        if slot.bytes is None or slot.bytes.nbytes < values.nbytes:
            _refuse(_WARM_UP)
        self._uses[weights] = values, values.stash
        super()._fill(slot, weights, values)

    def _looks_past_the_pass(self) -> bool:
        return False

    def end_pass(self, is_whole: bool) -> None:
        super().end_pass(is_whole)
        for each in self._slots if is_capturing(self.device) else ():
            each.join()

    def _take_sums(self, slot: Slot, weights: Weights) -> None:
        had_sums = weights.has_sums
        super()._take_sums(slot, weights)
        weights.has_sums = had_sums

    def _keep_changes(self, slot: Slot, weights: Weights, values: Values, waits: bool) -> None:
        if not values.stash:
            super()._keep_changes(slot, weights, values, False)
            return
        changes, ((memory, sums, _),) = self._real._changes_for(values), weights.checked
        if self._marks is None:
            self._marks = sc.pinned_empty(len(changes.marks))
            self._marks[:] = 0
        slot.queue(_core.save_changes, memory, sums, changes.bytes, self._marks)

    def _leave_with_views(self, slot: Slot, weights: Weights, values: Values, recurs: bool) -> None:
        weights.leave_slot_with_views(values, None)

    def leave(self, weights: Weights, will_recur: bool) -> None:
        slot = self.running.get(weights)
        is_plain = not slot or weights.was_used_plainly()
        super().leave(weights, will_recur)
        if slot and slot.saw_streams:
            _refuse("it uses a stream or an event; leave it out of offload's layers")
        if not is_plain:
            _refuse("it hands out a view of a weight, or replaces one; run one pass before")

    def _is_valid(self) -> bool:
        slots = zip(self._slots, self._real._slots, strict=False)
        has_slots = all(mine.bytes is real.bytes for mine, real in slots)
        return (
            has_slots
            and not self._has_changed_weights
            and all(
                weights.values is values and values.stash is stash and weights.is_as_we_left_it()
                for weights, (values, stash) in self._uses.items()
            )
        )

    def _look_for_changes(self) -> None:
        if not self._replay:
            return
        self._replay.wait()
        self._replay, self._has_changed_weights = None, bool(self._marks.any())
        for weights, (values, _) in self._uses.items():
            values.save_changes = None
            weights.has_sums &= not self._has_changed_weights
        if self._has_changed_weights:
            raise RuntimeError(
                "a CUDA graph has changed a compressed weight, and streamcopy could not keep that "
                "change; pass compress=False to offload"
            )

    def begin_replay(self) -> None:
        if self.running or is_capturing(self.device):
            raise RuntimeError(
                "this graph runs offloaded layers; replay it outside them, and outside any capture"
            )
        self._real._save_changes()
        for values, _ in self._uses.values():
            if values.save_changes:
                values.save_changes()
        self.end_guards()
        if not self._is_valid():
            raise RuntimeError(
                "streamcopy has moved offloaded weights since this graph was captured, as it does "
                "when a compressed one is used; run one pass and capture it again"
            )
        for each in self._real._slots:
            each.weights = None
            each.join()

    def end_replay(self) -> None:
        for each in self._real._slots:
            each.queue(sc.keep_alive)
        if self._marks is not None:
            self._replay = sc.keep_alive(current_stream(self.device))
            for values, stash in self._uses.values():
                values.save_changes = self._look_for_changes if stash else None


class _ThisThread(threading.local):
    graph: Callable[[], Any] | None = None


_capturing = _ThisThread()


def recording_of(slots: Slots) -> Recording:
    """For the graph that this thread is capturing."""
    if not (graph := _capturing.graph and _capturing.graph()):
        _refuse("it would not see the replays; capture it with torch.cuda.graph, on this thread")
    its: dict[Slots, Recording] = vars(graph).setdefault(_RECORDINGS, {})
    return its.get(slots) or its.setdefault(slots, Recording(slots))


def _in_turn(recording: Recording, replay: Callable[[], None]) -> None:
    call_plainly(recording.begin_replay)
    try:
        replay()
    finally:
        call_plainly(recording.end_replay)


@functools.cache
def watch_graphs() -> None:
    kind = torch.cuda.CUDAGraph
    begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay

    @functools.wraps(begin)
    def capture_begin(graph: Any, *arguments: Any, **options: Any) -> None:
        begin(graph, *arguments, **options)
        vars(graph).pop(_RECORDINGS, None)
        _capturing.graph = weakref.ref(graph)

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        _capturing.graph = None
        end(graph)

    @functools.wraps(replay)
    def replay_in_turn(graph: Any) -> None:
        call = partial(replay, graph)
        for each in sorted(vars(graph).get(_RECORDINGS, {}).values(), key=lambda e: id(e.lock)):
            call = partial(within, each.lock, _in_turn, each, call)
        call()

    kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, replay_in_turn
