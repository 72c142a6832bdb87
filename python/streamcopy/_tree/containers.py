"""What each type is in a tree, and how a container is made again with other members."""

import array
import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import lru_cache, partial
from typing import Any, Literal, TypeAlias

import numpy as np

Make: TypeAlias = Callable[[list[Any]], Any]
Opened: TypeAlias = tuple[list[Any], Make, list[Any] | None]
"""A container's members, what makes it from others, and their keys unless they are positions."""
Role: TypeAlias = Literal["array", "numpy", "other", "unknown"] | Callable[[Any], Opened]

PLAIN = (dict, list, tuple)


class Field(str):
    """A key that is an attribute's name."""


@lru_cache(256)
def role_of(kind: type) -> Role:
    """For a container, the function that opens it. Of an unknown type, only an instance tells."""
    if issubclass(kind, str | bytes | bytearray | int | float | complex | np.generic | type):
        return "other"
    if issubclass(kind, np.ndarray):
        return "numpy"
    if issubclass(kind, Mapping):
        return _open_mapping
    if issubclass(kind, list | tuple):
        return _open_sequence
    protocols = ("__dlpack__", "__cuda_array_interface__", "__array__")
    if issubclass(kind, array.array | memoryview) or any(hasattr(kind, each) for each in protocols):
        return "array"
    return _open_dataclass if dataclasses.is_dataclass(kind) else "unknown"


def _open_sequence(node: Any) -> Opened:
    kind = type(node)
    if kind is not list and isinstance(node, list):
        return list(node), partial(_refill_list, copy.copy(node)), None
    if hasattr(kind, "_fields"):
        return list(node), kind._make, [Field(each) for each in kind._fields]
    return list(node), kind, None


def _refill_list(clone: list[Any], members: list[Any]) -> list[Any]:
    clone[:] = members
    return clone


def _open_mapping(node: Any) -> Opened:
    keys = list(node)
    if type(node) is dict:
        return list(node.values()), lambda members: dict(zip(keys, members, strict=True)), keys
    return (
        [node[key] for key in keys],
        partial(_remake_mapping, type(node), _clone(node), keys),
        keys,
    )


def _clone(node: Any) -> Any:
    """A copy with its attributes, whose items can be set without changing it. Or else None."""
    state = getattr(node, "__dict__", None)
    if not isinstance(node, MutableMapping) or not (state or isinstance(node, dict)):
        return None
    try:
        clone: Any = copy.copy(node)
    except TypeError:
        return None
    if state is node:
        clone.__dict__ = clone
    elif not isinstance(node, dict):  # Its items are in one of its attributes.
        for name, value in list(vars(clone).items()):
            if isinstance(value, MutableMapping | list):
                vars(clone)[name] = copy.copy(value)
    return clone


def _remake_mapping(kind: Any, clone: Any, keys: list[Any], members: list[Any]) -> Any:
    items = dict(zip(keys, members, strict=True))
    if clone is None:
        return kind(items)
    try:
        for key, member in items.items():
            clone[key] = member
    except TypeError:  # A frozen subclass of dict.
        return kind(items)
    return clone


def _open_dataclass(node: Any) -> Opened:
    names = [Field(each.name) for each in dataclasses.fields(node) if hasattr(node, each.name)]
    members = [getattr(node, each) for each in names]
    # Not by its constructor, whose `__post_init__` has had its turn.
    make = partial(_set_fields, copy.copy(node), names)
    make([None] * len(names))  # So that the copy keeps no source alive.
    return members, make, names


def _set_fields(clone: Any, names: list[Field], members: list[Any]) -> Any:
    for name, member in zip(names, members, strict=True):
        object.__setattr__(clone, str(name), member)
    return clone
