"""Which layers of a module are offloaded, and which of their tensors."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from streamcopy._interop.torch_internals import unseen_by_dynamo
from streamcopy._interop.torch_storages import leave_in_place, plainly, storage_id, within
from streamcopy.torch._storages import is_dense, nbytes_of, parts_of

T = TypeVar("T")

# A smaller buffer stays on the GPU: many change in each pass, which would end the compression.
_LEAST_BUFFER_BYTES = 1 << 20
# A parameter stays too if this many would fit in its layer. It would cost more time than memory.
_MOST_OF_THE_SMALLEST = 8192

_LEAST_TABLE_BYTES = 1 << 20
_LEAST_EXPERTS = 4

Place = tuple[Any, str]
"""A module, and the name of one of its own tensors."""


@unseen_by_dynamo
def and_surely(call: Callable[[], T], end: Callable[[], object]) -> T:
    """Like `finally`, but `end` runs again if it may have been interrupted. It must allow that."""
    try:
        try:
            return call()
        finally:
            end()
    except BaseException:
        end()
        raise


def _default_layers(module: Any, is_member: bool = False) -> Iterator[Any]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    if is_member and not (is_list or isinstance(module, nn.ModuleDict)):
        yield module
        return
    for each in module.children():
        yield from _default_layers(each, is_member or is_list)


def own_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)


def _keys(tensor: Any) -> set[object]:
    """Two tensors that share memory have one in common."""
    return {id(tensor), *(storage_id(each) for each in parts_of([tensor]) if is_dense(each))}


@plainly
def find_layers(
    module: Any, layers: Iterable[Any] | None, all_tables: bool
) -> dict[Any, list[Place]]:
    """Each layer that has tensors to offload. One that it shares with the rest stays on the GPU.

    A large embedding table in a layer is a layer too, and with `all_tables` so is any other.
    """
    chosen = dict.fromkeys(_default_layers(module) if layers is None else layers)
    within = set(module.modules())
    for number, each in enumerate(chosen):
        if each not in within:
            raise ValueError(f"layers[{number}] is no part of the module; pass its submodules")
    for each in within:
        if isinstance(each, nn.TransformerEncoder):  # It picks its kernels by that one's classes.
            chosen.pop(each.layers[0], None)
    for outer in [module] if all_tables and layers is None else [*chosen]:
        for each in filter(is_table, outer.modules()):
            if nbytes_of(each.parameters()) >= _LEAST_TABLE_BYTES:
                chosen[each] = None
    places: dict[Any, list[Place]] = {each: [] for each in (*chosen, None)}
    users: dict[object, set[Any]] = {}

    def visit(part: Any, layer: Any) -> None:
        layer = part if part in chosen else layer
        for name, tensor in own_tensors(part):
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device; load the weights first")
            places[layer].append((part, name))
            for key in _keys(tensor):
                users.setdefault(key, set()).add(layer)
        for each in part.children():
            visit(each, layer)

    def leaving(own: list[Place]) -> Iterator[Place]:
        tensors = [getattr(*each) for each in own]
        sizes = [each.numel() * each.element_size() for each in tensors]
        least_bytes = sum(sizes) / _MOST_OF_THE_SMALLEST
        for place, tensor, nbytes in zip(own, tensors, sizes, strict=True):
            goes = nbytes >= (
                least_bytes if isinstance(tensor, nn.Parameter) else _LEAST_BUFFER_BYTES
            )
            if (goes or nn.parameter.is_lazy(tensor)) and all(
                len(users[e]) == 1 for e in _keys(tensor)
            ):
                yield place

    visit(module, None)
    return {each: own for each in chosen if (own := [*leaving(places[each])])}


def without_trainable(layers: dict[Any, list[Place]]) -> dict[Any, list[Place]]:
    """A frozen tensor that shares memory with a trainable one stays with it."""

    def frozen(places: list[Place]) -> list[Place]:
        tensors = [getattr(*each) for each in places]
        staying = {key for each in tensors if each.requires_grad for key in _keys(each)}
        return [place for place in places if staying.isdisjoint(_keys(getattr(*place)))]

    return {each: left for each, places in layers.items() if (left := frozen(places))}


def is_table(module: Any) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _experts_in(layer: Any) -> Iterator[tuple[int, list[Any]]]:
    """The number in each group of experts, and its tensors: a stack of matrices, or a list."""
    for name, each in layer.named_modules():
        if isinstance(each, nn.ModuleList | nn.ModuleDict) and "expert" in name.rpartition(".")[2]:
            yield len(each), [*each.parameters()]
        elif not hasattr(each, "kernel_size"):
            stacks = (
                e for _, e in own_tensors(each) if not nn.parameter.is_lazy(e) and e.dim() == 3
            )
            yield from ((len(stack), [stack]) for stack in stacks)


def most_rows_in_place(layer: Any, places: list[Place]) -> float:
    """Up to this many tokens, reading what they choose across the link beats an upload of it all.

    They then choose about two thirds of the experts, in the usual models. It is -1 if it has none.
    """
    if is_table(layer):
        return math.inf
    own = [getattr(*each) for each in places]
    groups = [each for each in _experts_in(layer) if each[0] >= _LEAST_EXPERTS]
    chosen = {id(each) for _, tensors in groups for each in tensors}
    if 2 * nbytes_of(parts_of(e for e in own if id(e) in chosen)) <= nbytes_of(parts_of(own)):
        return -1
    return math.sqrt(2 * min(count for count, _ in groups))


def move(module: Any, device: Any, except_for: Iterable[Any] = ()) -> None:
    """`module.to(device)`, which leaves those modules inside it alone."""
    staying = {*module.modules()}.intersection(except_for) - {module}

    def leave(in_place: bool) -> None:
        for each in staying:
            leave_in_place(each, in_place)

    def to() -> None:
        leave(True)
        made_in_inference_mode = any(
            each.is_inference() for each in module.parameters() if not nn.parameter.is_lazy(each)
        )
        within(torch.inference_mode(made_in_inference_mode), module.to, device)

    and_surely(to, partial(leave, False))
