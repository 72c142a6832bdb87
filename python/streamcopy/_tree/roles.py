"""What each type is in a tree: an array, a container, an object that moves itself, or none."""

from __future__ import annotations

import array
import copy
import dataclasses
import gc
import sys
from collections import UserList, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streamcopy._interop import jax, torch, torch_internals
from streamcopy._tree import movers, tensors
from streamcopy._tree.containers import (
    Opened,
    as_it_is,
    can_rebuild,
    open_instance,
    open_mapping,
)

if TYPE_CHECKING:
    from streamcopy._tree.skeleton import Skeleton

_VALUES = (str, bytes, int, float, complex, type(None), np.generic, Enum, range)
_CODE = (type, ModuleType, FunctionType, MethodType, CodeType, FrameType)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, UserList, SimpleNamespace)
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array__")


class Role(NamedTuple):
    is_array: Callable[[Any], object] | None = None
    open: Callable[[Any, Skeleton], Opened | None] | None = None
    """For an object that is no array. None from it means that the object passes through."""


@lru_cache(256)
def role_of(kind: type) -> Role:
    if issubclass(kind, _VALUES + _CODE):
        return Role()
    if torch.is_tensor_type(kind):
        return Role(tensors.plain_check(kind), tensors.open_tensor)
    if issubclass(kind, bytearray):
        return Role(None, _open_text)
    if _is_array_type(kind):
        return Role(_holds_numbers, _open_text)
    if movers.may_move_itself(kind):
        return Role(None, _open_mover)
    return Role(None if _is_container(kind) else _has_interface, _open)


@lru_cache(256)
def role_in_place(kind: type) -> Role:
    """For arrays that are paired with others. Neither a tensor nor JAX's keys are taken apart."""
    if torch.is_tensor_type(kind):
        return Role(lambda _: True)
    role = role_of(kind)
    is_array = role.is_array
    return Role(is_array and (lambda node: jax.is_key(node) or is_array(node)), role.open)


@lru_cache(256)
def role_within_mover(kind: type) -> Role:
    """Here every tensor is an array, and all else that holds one is opened."""
    if torch.is_tensor_type(kind):
        return Role(lambda _: True)
    role = role_of(kind)
    return Role(role.is_array, _open_all) if role.open in (_open, _open_mover) else role


def _is_array_type(kind: type) -> bool:
    if issubclass(kind, Mapping | list | tuple | type):
        return False
    has_protocol = any(hasattr(kind, each) for each in _PROTOCOLS)
    return has_protocol or issubclass(kind, array.array | memoryview)


def _is_container(kind: type) -> bool:
    namespace = getattr(sys.modules.get("argparse"), "Namespace", ())
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__")
    return is_record or issubclass(kind, (*_CONTAINERS, Mapping, namespace))


def has_members(kind: type) -> bool:
    """Whether it is a container, or an object that moves itself."""
    return role_of(kind).open is _open_mover or (
        role_of(kind).open is _open and _is_container(kind)
    )


def _has_interface(node: object) -> bool:
    return hasattr(node, "__cuda_array_interface__") and not _open_registered(node)


def _holds_numbers(node: Any) -> bool:
    """False for text. Whatever else cannot be read is refused when it is."""
    dtype = getattr(node, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return dtype.kind not in "SUT"
    if jax.is_key(node):
        return False
    if hasattr(type(node), "__array__") and not hasattr(type(node), "__cuda_array_interface__"):
        with suppress(TypeError, ValueError):
            return not _is_text(np.asarray(node))
    return True


def _is_text(values: Any) -> bool:
    if values.dtype.kind != "O":
        return values.dtype.kind in "SUT"
    missing = (type(None), type(getattr(sys.modules.get("pandas"), "NA", None)))
    return all(
        isinstance(each, (str, bytes, *missing)) or (isinstance(each, float) and each != each)
        for each in values.flat
    )


def _open_text(node: Any, skeleton: Skeleton) -> Opened:
    if jax.is_key(node):
        return Opened(*jax.key_parts(node))
    return as_it_is(node.copy() if skeleton.is_snapshot and hasattr(node, "copy") else node)


def _open_registered(node: object) -> Opened | None:
    parts = torch_internals.pytree_parts(node) or jax.pytree_parts(node)
    return Opened(*parts) if parts else None


def _open(node: Any, _: Skeleton) -> Opened | None:
    kind = type(node)
    if isinstance(node, Mapping) and not (isinstance(node, dict) and can_rebuild(kind)):
        return _open_registered(node) or open_mapping(node, holds_arrays)
    if _is_container(kind) and can_rebuild(kind):
        return open_instance(node)
    if isinstance(node, tuple):  # One in C, such as `torch.Size` or the result of `torch.max`.
        return Opened(list(node), kind) if holds_arrays(tuple(node)) else as_it_is(node)
    return _open_registered(node)


def _open_mover(node: Any, skeleton: Skeleton) -> Opened | None:
    return movers.open_mover(node, skeleton) or _open(node, skeleton)


def _open_all(node: Any, skeleton: Skeleton) -> Opened | None:
    kind = type(node)
    if movers.may_move_itself(kind):
        return open_instance(node) if can_rebuild(kind) else as_it_is(copy.deepcopy(node))
    if opened := _open(node, skeleton):
        return opened
    can_copy = can_rebuild(kind) and not hasattr(kind, "__del__")
    return open_instance(node) if can_copy and holds_arrays(node) else as_it_is(node)


def holds_arrays(thing: object) -> bool:
    return any(map(_is_an_array, _reachable(thing)))


def _is_an_array(node: object) -> bool:
    kind: type = type(node)
    return torch.is_tensor_type(kind) or (
        role_of(kind).is_array is _holds_numbers and _holds_numbers(node)
    )


def _reachable(thing: object) -> Iterator[object]:
    seen, level = {id(thing)}, [thing]
    while level:
        yield from level
        inner = {id(each): each for each in gc.get_referents(*level)}
        level = [
            each
            for key, each in inner.items()
            if key not in seen and not issubclass(type(each), _VALUES + _CODE)
        ]
        seen.update(inner)
