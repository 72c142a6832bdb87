"""The classes by which we see Python code use a tensor whose values have left the GPU.

Code that gets past them finds the values, or else a storage that raises.
"""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from streamcopy._interop.torch import MARK, own_class
from streamcopy._interop.torch_storages import (
    CAN_TAKE_DATA,
    NO_TORCH_FUNCTION,
    allow_fused_kernels,
    backward_number,
    call_plainly,
    plainly,
)
from streamcopy.torch._devices import is_capturing
from streamcopy.torch._storages import parts_of
from streamcopy.torch._values import Values, holding

_SECONDS_FOR_A_LAYER = 120


def _functions(names: str) -> set[Any]:
    """As `__torch_function__` gets them."""
    found = [getattr(Tensor, each) for each in names.split() if hasattr(Tensor, each)]
    methods = {each for each in found if callable(each)}
    return methods.union(*({each.__get__, each.__set__} for each in found if not callable(each)))


_WITHOUT_VALUES = _functions(
    "shape size ndim dim numel nelement nbytes stride storage_offset is_contiguous __len__ dtype "
    "element_size itemsize is_floating_point is_complex device get_device is_cuda is_cpu is_meta "
    "layout is_sparse is_nested is_quantized is_inference requires_grad requires_grad_ grad "
    "grad_fn is_leaf retains_grad new_empty new_zeros new_ones"
) | {torch.empty_like, torch.zeros_like, torch.is_floating_point, torch.numel, CAN_TAKE_DATA}
_CONVERSIONS = _functions("to cuda type float double half bfloat16")
_WITH_ADDRESS = _functions(
    "data_ptr const_data_ptr untyped_storage storage __cuda_array_interface__ __dlpack__"
)


def _is_plain(kind: Any) -> bool:
    return kind is Tensor or (
        kind.__torch_function__ is NO_TORCH_FUNCTION
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def _tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for each in values:
        if isinstance(each, list | tuple):
            yield from _tensors_in(each)
        elif isinstance(each, Tensor):
            yield each


@plainly
def _changes_nothing(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """For the calls by which `module.to` finds a tensor as it should be."""
    tensor, *rest = arguments
    if function == Tensor.data.__set__:
        return rest[0] is tensor
    if function not in _CONVERSIONS or "memory_format" in options:
        return False
    sample = tensor.new_empty(0)
    return function(sample, *rest, **options) is sample


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _intercept(function: Any, _: Any, arguments: tuple[Any, ...] = (), options: Any = None) -> Any:
    options = options or {}
    if arguments and isinstance(arguments[0], Tensor) and _is_plain(own_class(type(arguments[0]))):
        if function in _WITHOUT_VALUES:
            return call_plainly(function, *arguments, **options)
        if _changes_nothing(function, arguments, options):
            return arguments[0]
    return _use(function, *arguments, **options)


class _ThisThread(threading.local):
    torch_function: Any = staticmethod(_intercept)
    """That of a tensor in a slot. It is switched off in the thread that runs the layer."""


this_thread = _ThisThread()


@plainly
def _watched_among(arguments: Iterable[Any]) -> list[Any]:
    found = {id(each): each for each in parts_of(_tensors_in(arguments))}
    watched = [each for each in found.values() if own_class(type(each)) is not type(each)]
    if this_thread.torch_function is NO_TORCH_FUNCTION:
        return [each for each in watched if not _is_in_slot(each)]
    deadline = time.monotonic() + _SECONDS_FOR_A_LAYER
    while any(map(_is_in_slot, watched)):
        if time.monotonic() > deadline:
            raise RuntimeError(
                "another thread is running the offloaded layer that has this tensor; if that layer "
                "waits for this thread, leave it out of offload's layers"
            )
        time.sleep(1e-4)
    return watched


def _use(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Calls the function with ordinary tensors, which lie in pinned memory."""
    tensors = _watched_among([*arguments, *options.values()])
    if layer := _recomputed_layer(tensors, function):
        return layer.run_in_slot(partial(function, *arguments, **options))
    call = partial(_call_with, tensors, function, arguments, options)
    return holding(filter(None, map(mark_of, tensors)), call)


@plainly
def _recomputed_layer(tensors: list[Any], function: Any) -> Any:
    """A checkpoint inside a layer uses its weights again in the backward pass, without it."""
    if backward_number() < 0 or not torch.is_grad_enabled() or function in _WITH_ADDRESS:
        return None
    if len(marks := {*map(mark_of, tensors)}) > 1 or not all(map(is_away, tensors)):
        return None
    layer: Any = (values := next(iter(marks), None)) and values.layer and values.layer()
    is_free = layer and layer.run_in_slot and layer.values is values and not layer.need_gradients()
    return layer if is_free and layer not in layer.owner.running else None


def _call_with(tensors: list[Any], function: Any, arguments: Any, options: Any) -> Any:
    marks = [*map(mark_of, tensors)]
    try:
        _lend(tensors, marks, function in _WITH_ADDRESS)
        return function(*arguments, **options)
    finally:
        _watch_again(tensors, marks)


@plainly
def _lend(tensors: list[Any], marks: list[Values | None], with_address: bool) -> None:
    if any(map(is_capturing, {each.device for each in marks if each})):
        raise RuntimeError(
            "a graph cannot use a tensor that is asleep or offloaded, since its address will "
            "change; call wake() or close() before the capture"
        )
    for tensor, values in zip(tensors, marks, strict=True):
        if values:
            values.lend(tensor, with_address)
        unwatch(tensor)
        if tensor.is_leaf and (grad := tensor.grad) is not None and (its := mark_of(grad)):
            its.lend(grad)  # Autograd adds to it without Python.


@plainly
def _watch_again(tensors: list[Any], marks: list[Values | None]) -> None:
    lost = set()
    for tensor, values in zip(tensors, marks, strict=True):
        if values and values.number_of(tensor) is not None:
            watch(tensor, values)
        elif values:
            lost.add(values)
    watch_wrappers(tensors)
    for each in lost:
        if layer := each.layer and each.layer():
            layer.owner.note_loss(layer)


def _detach(tensor: Any) -> Any:
    kind: Any = own_class(type(tensor))
    result = _use(kind.detach, tensor)
    if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:  # It wants two of one class.
        unwatch(tensor)
        result.__class__ = kind
    return result


def _subclass(kind: Any, metaclass: type, members: dict[str, Any]) -> type:
    members |= {
        "__slots__": (),
        "__new__": lambda _, *arguments, **options: kind(*arguments, **options),
        "__reduce_ex__": lambda self, protocol: _use(kind.__reduce_ex__, self, protocol),
        "__deepcopy__": lambda self, memo: _use(kind.__deepcopy__, self, memo),
        "_streamcopy_own_class": kind,
    }
    made: type = metaclass(kind.__name__, (kind,), members)
    if kind in (Tensor, nn.Parameter):
        allow_fused_kernels(made)
    return made


@cache
def class_at_rest(kind: Any) -> type:
    members = {
        "__torch_function__": staticmethod(_intercept),
        "__dlpack_c_exchange_api__": None,  # It would get past that.
        "detach": _detach,
    }
    return _subclass(kind, type(kind), members)


@cache
def class_in_slot(kind: Any) -> type:
    """The layer sees no override, so it takes the same kernels. Other threads wait for its end."""
    if not _is_plain(kind):
        return kind  # type: ignore[no-any-return]
    # PyTorch would swallow a KeyboardInterrupt if this ran Python code.
    by_thread = {"__torch_function__": property(partial(getattr, this_thread, "torch_function"))}
    return _subclass(kind, type("InSlot", (type(kind),), by_thread), {**by_thread})


def _is_in_slot(tensor: Any) -> bool:
    return type(tensor) is class_in_slot(own_class(type(tensor)))


def mark_of(tensor: Any) -> Values | None:
    return vars(tensor).get(MARK)  # type: ignore[no-any-return]


def watch(tensor: Any, values: Values) -> None:
    tensor.__dict__ = vars(tensor) | {MARK: values}  # A pickler may have the old one.
    tensor.__class__ = class_at_rest(own_class(type(tensor)))


def is_away(tensor: Any) -> bool:
    """Whether it still lies in the values that it is marked with."""
    return bool((values := mark_of(tensor)) and values.number_of(tensor) is not None)


def watch_wrappers(tensors: Iterable[Any]) -> list[Any]:
    """Watches and returns the wrappers of watched tensors, since their code may get past those."""
    watched = []
    for each in tensors:
        if not mark_of(each):
            each.__class__ = kind = own_class(type(each))
            if any(map(mark_of, parts_of([each]))):
                each.__class__ = class_at_rest(kind)
                watched.append(each)
    return watched


def unwatch(tensor: Any) -> None:
    tensor.__class__ = own_class(type(tensor))
    vars(tensor).pop(MARK, None)
