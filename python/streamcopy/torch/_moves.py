"""Taking tensors off the GPU, and bringing them back.

A tensor changes by one assignment, once its values are safe in the new place.
"""

import gc
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from streamcopy._interop.torch_storages import plainly
from streamcopy.torch._devices import join, synchronize
from streamcopy.torch._storages import Storage, add_other_tensors, storages_of
from streamcopy.torch._values import Values, holding
from streamcopy.torch._watching import mark_of, unwatch, watch, watch_wrappers


def without_other_holders(storages: list[Storage], where: str) -> list[Storage]:
    """Those whose tensors can all be found. It warns of the rest, which have to stay."""
    add_other_tensors(storages)
    if any(each.has_other_holders for each in storages):
        gc.collect()  # Garbage may hold one, as it does after `torch.save` in some versions.
    if nbytes := sum(each.bytes.nbytes for each in storages if each.has_other_holders):
        warnings.warn(
            f"{nbytes} bytes stay on the {where}, since something other than a tensor in Python "
            "holds them, such as an autograd graph, a prepared copy or another library; drop that",
            stacklevel=2,
        )
    return [each for each in storages if not each.has_other_holders]


def hand_over(storages: list[Storage], values: Values) -> None:
    """The values must have been taken."""
    for storage, memory in zip(storages, values.at_rest, strict=True):
        for each in storage.tensors.values():
            watch(each, values)
        storage.point_at(memory)


def sleeping_values(tensors: Iterable[Any]) -> set[Values]:
    return {each for each in map(mark_of, tensors) if each and not each.layer}


def bring_back(tensors: Iterable[Any], of: set[Values]) -> None:
    """Gives those that lie in these values memory of their own on the GPU, with all their views.

    If there is no room, it raises and changes nothing.
    """
    holding(of, partial(_bring_back, tensors, of))


@plainly
def _bring_back(tensors: Iterable[Any], wanted: set[Values]) -> None:
    parts = [*tensors]
    for each in (devices := {each.device for each in wanted}):
        synchronize(each)
    places = {
        id(memory): (values, number)
        for values in wanted
        for storages in (values.host, values.guards)
        for number, memory in enumerate(storages)
    }
    found = storages_of(parts, [each for values in wanted for each in values.host + values.guards])
    used = {places[id(each.bytes)] for each in found if each.tensors}
    place_of = {each: place for each in found if (place := places[id(each.bytes)]) in used}
    hosts = [each for each, (values, i) in place_of.items() if each.bytes is values.host_at(i)]
    add_other_tensors(place_of.keys() - hosts)  # Any other holder of a guard just goes on raising.
    used -= {place_of[each] for each in {*hosts}.difference(without_other_holders(hosts, "host"))}
    fresh: dict[Values, dict[int, Any]] = {each: {} for each in wanted}
    try:
        for values, memory in fresh.items():
            memory |= {
                i: torch.empty(each.stop - each.start, dtype=torch.uint8, device=values.device)
                for i, each in enumerate(values.ranges)
                if (values, i) in used
            }
            if memory:
                join(values.copy_to(memory), values.device)
    except BaseException:
        for memory in fresh.values():
            memory.clear()  # The traceback would keep it.
        raise
    finally:
        for each in devices:
            synchronize(each)
    joined: dict[tuple[Values, int], Storage] = {}
    for storage, place in place_of.items():
        if place in used:
            joined.setdefault(place, storage).tensors |= storage.tensors
    for (values, number), storage in joined.items():
        storage.point_at(fresh[values][number])
        parts += storage.tensors.values()
    for each in parts:
        if (its := mark_of(each)) and its in wanted and its.number_of(each) is None:
            unwatch(each)
    watch_wrappers(parts)
