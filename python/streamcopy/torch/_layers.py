"""Which layers of a module are offloaded, and which of their tensors."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from streamcopy._interop.torch_internals import version_of
from streamcopy.torch._storages import can_be_taken, is_away, is_dense, parts_of

# A smaller buffer stays on the GPU. Batch norm changes its own in a way that cannot be seen.
_LEAST_BUFFER_BYTES = 1 << 20

Place = tuple[Any, str]
"""A module, and the name of one of its own tensors."""


def _default_layers(module: Any, is_member: bool = False) -> Iterator[Any]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    if is_member and not (is_list or isinstance(module, nn.ModuleDict)):
        yield module
        return
    for each in module.children():
        yield from _default_layers(each, is_member or is_list)


def _own_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)


def _keys(tensor: Any) -> set[int]:
    """Two tensors that share memory have one in common."""
    storages = (each.untyped_storage() for each in parts_of(tensor) if is_dense(each))
    return {id(tensor), *(each.data_ptr() for each in storages if each.nbytes())}


def find_layers(module: Any, layers: Iterable[Any] | None) -> dict[Any, list[Place]]:
    """Each layer that has tensors to offload. One that it shares with the rest stays on the GPU."""
    chosen = dict.fromkeys(_default_layers(module) if layers is None else layers)
    within = set(module.modules())
    for number, each in enumerate(chosen):
        if each not in within:
            raise ValueError(f"layers[{number}] is no part of the module; pass its submodules")
    for each in within:
        if isinstance(each, nn.TransformerEncoder):  # It picks its kernels by that one's classes.
            chosen.pop(each.layers[0], None)
    places: dict[Any, list[Place]] = {each: [] for each in (*chosen, None)}
    users: dict[int, set[Any]] = {}

    def visit(part: Any, layer: Any) -> None:
        layer = part if part in chosen else layer
        for name, tensor in _own_tensors(part):
            if is_away(tensor):
                raise ValueError(f"{name} is asleep or offloaded; wake() or close() that first")
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device; load the weights first")
            places[layer].append((part, name))
            for key in _keys(tensor):
                users.setdefault(key, set()).add(layer)
        for each in part.children():
            visit(each, layer)

    def goes(place: Place) -> bool:
        tensor = getattr(*place)
        is_large = tensor.numel() * tensor.element_size() >= _LEAST_BUFFER_BYTES
        shows_changes = version_of(tensor) is not None
        return (
            can_be_taken(tensor)
            and (isinstance(tensor, nn.Parameter) or (is_large and shows_changes))
            and all(len(users[each]) == 1 for each in _keys(tensor))
        )

    visit(module, None)
    return {each: own for each in chosen if (own := [*filter(goes, places[each])])}


def move(module: Any, device: Any, except_for: Iterable[Any] = ()) -> None:
    """It lacks those layers meanwhile, so that `to` leaves them alone."""
    layers, taken = set(except_for), []
    try:
        for parent in [*module.modules()]:
            while found := [each for each in parent.named_children() if each[1] in layers]:
                for name, each in found:
                    taken.append((parent, name, each))
                    parent.add_module(name, None)
        with torch.inference_mode(any(each.is_inference() for each in module.parameters())):
            module.to(device)
    finally:
        for parent, name, each in taken:
            parent.add_module(name, each)


def home_of(module: Any) -> Any:
    return next((each.device for each in module.parameters()), torch.device("cpu"))
