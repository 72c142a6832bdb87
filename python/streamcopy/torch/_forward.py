"""What runs in place of an offloaded module's `forward`."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

import torch

from streamcopy._interop.torch_internals import unseen_by_dynamo
from streamcopy._interop.torch_storages import (
    NO_TORCH_FUNCTION,
    call_before_streams_are_used,
    call_plainly,
    compile_again,
    compiled_module_in,
    graph_break,
    plainly,
    within,
)
from streamcopy.torch._graphs import recording_of, watch_graphs
from streamcopy.torch._layers import and_surely
from streamcopy.torch._slots import Slots
from streamcopy.torch._training import run_with_gradients
from streamcopy.torch._watching import this_thread
from streamcopy.torch._weights import Weights

_NOT_TRACEABLE = (
    "streamcopy moves an offloaded layer's weights before and after its forward, which cannot be "
    "a part of a compiled graph; call layer.compile() on each layer, or pass fullgraph=False"
)


class _ThisThread(threading.local):
    passes: tuple[Slots, ...] = ()
    """For each forward that it is in."""
    layers: tuple[Weights, ...] = ()


_thread = _ThisThread()


def _note_streams() -> None:
    for each in _thread.layers:
        each.owner.note_streams()


@plainly
def _count_rows(inputs: Iterable[Any]) -> float:
    """The tokens in the first tensor."""
    for each in inputs:
        if isinstance(each, torch.Tensor) and not each.is_nested and each.dim() and each.numel():
            return int(each.numel() // (each.shape[-1] if each.is_floating_point() else 1))
    return math.inf


class Forward:
    """Stands in for the `forward` of a layer, or of a module that has layers inside.

    It is no hook, since a layer that has any may choose other kernels.
    """

    def __init__(self, module: Any, slots: Slots, weights: Weights | None) -> None:
        update_wrapper(self, module.forward, updated=())
        self._module, self._forward = module, module.forward
        self._before = vars(module).get("forward")
        self.slots: Slots | None = slots
        self.weights = weights
        if weights:
            weights.run_in_slot = self._run_in_slot
        _forwards[module] = weakref.ref(self)
        vars(module)["forward"] = self

    @unseen_by_dynamo
    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if self.slots is None:
                return self._forward(*arguments, **options)
            graph_break(msg=_NOT_TRACEABLE)
        slots, weights, call = (
            self.slots,
            self.weights,
            partial(self._forward, *arguments, **options),
        )
        if slots and weights and torch.is_grad_enabled() and weights.need_gradients():
            slots.keep_trainable()
            new = call_plainly(forward_of, self._module)
            slots, weights = (new.slots, new.weights) if new else (None, None)
        rows = math.inf
        if slots and slots.counts_rows:
            rows = _count_rows([*arguments, *options.values()])
        return _run(slots, weights, call, rows, False) if slots else call()

    def _run_in_slot(self, call: Callable[[], Any]) -> Any:
        """For one operation that a checkpoint inside the layer computes again."""
        return _run(self.slots, self.weights, call, math.inf, True) if self.slots else call()

    def remove(self) -> None:
        """Its layer comes back to the GPU."""
        if self.slots and self.weights:
            within(self.slots.lock, call_plainly, self.weights.release)
        self._step_aside()
        self.slots = self.weights = None

    @unseen_by_dynamo
    def _step_aside(self) -> None:
        if vars(self._module).get("forward") is self and self._before:
            vars(self._module)["forward"] = self._before
        elif vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]

    @unseen_by_dynamo
    def call_without(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """Its module has its own forward meanwhile."""

        def call() -> Any:
            self._step_aside()
            return function(*arguments, **options)

        restore = partial(vars(self._module).__setitem__, "forward", self._module.forward)
        return and_surely(unseen_by_dynamo(call), restore) if self.slots else call()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module is an ordinary one."""
        return (partial, (self._before,)) if self._before else (getattr, (self._module, "forward"))


@unseen_by_dynamo
def _run(slots: Slots, weights: Weights | None, call: Any, rows: float, is_one_step: bool) -> Any:
    before = _thread.passes, _thread.layers, this_thread.torch_function
    if slots.device.type == "cuda" and weights not in before[1] and _is_capturing():
        slots = call_plainly(recording_of, slots)
    if weights in before[1] if weights else slots in before[0]:
        return call()  # Other code may have wrapped the forward, or kept it.
    start = partial(_start, slots, weights, call, rows, is_one_step)
    end = partial(call_plainly, _end, slots, weights, before, is_one_step)
    return within(slots.lock, and_surely, start, end) if weights else and_surely(start, end)


_is_capturing = torch.cuda.is_current_stream_capturing


@unseen_by_dynamo
def _start(slots: Slots, weights: Weights | None, call: Any, rows: float, is_one_step: bool) -> Any:
    layers, _thread.layers = _thread.layers, ()  # Our own use of a stream is not the layers'.
    if weights:
        call_plainly(slots.enter, weights, slots in _thread.passes, rows)
        this_thread.torch_function = NO_TORCH_FUNCTION
    else:
        within(slots.lock, call_plainly, slots.begin_pass)
    _thread.layers = (*layers, weights) if weights else layers
    _thread.passes += (slots,)
    if weights and weights.values and torch.is_grad_enabled():
        return run_with_gradients(weights, call, is_one_step)
    return call()


def _end(slots: Slots, weights: Weights | None, before: Any, is_one_step: bool) -> None:
    _thread.passes, _thread.layers, this_thread.torch_function = before
    if weights:
        slots.leave(weights, not is_one_step)
    if slots not in before[0]:
        within(slots.lock, slots.end_pass, not weights)


_forwards: weakref.WeakKeyDictionary[Any, Callable[[], Forward | None]] = (
    weakref.WeakKeyDictionary()
)


def forward_of(module: Any) -> Forward | None:
    forward = _forwards[module]() if module in _forwards else None
    return forward if forward and forward.slots else None


def forwards_in(module: Any) -> dict[Any, Forward]:
    return {each: forward for each in module.modules() if (forward := forward_of(each))}


def free_slots(modules: Iterable[Any], with_stashes: bool = False) -> None:
    for slots in {each.slots for module in modules for each in forwards_in(module).values()}:
        assert slots
        within(slots.lock, call_plainly, slots.free, with_stashes)


def _note_submodule(_: Any, __: str, added: Any) -> None:
    """After `layers[i] = torch.compile(layers[i])`, the weights move outside the compiled code."""
    inner = (layer := compiled_module_in(added)) is not None and forward_of(layer)
    if inner and inner.slots and inner.weights and not forward_of(added):
        within(inner.slots.lock, inner.call_without, compile_again, added)
        outer = Forward(added, inner.slots, inner.weights)
        outer._forward = partial(inner.call_without, outer._forward)


@functools.cache
def watch_pytorch() -> None:
    call_before_streams_are_used(_note_streams)
    watch_graphs()
    torch.nn.modules.module.register_module_module_registration_hook(_note_submodule)
