"""Pairing the arrays of two trees, by key and position."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from streamcopy._interop import jax, torch
from streamcopy._tree.containers import as_step
from streamcopy._tree.movers import may_move_itself
from streamcopy._tree.roles import (
    has_members,
    holds_arrays,
    role_in_place,
    role_within_mover,
)
from streamcopy._tree.skeleton import MOST_DEPTH, Skeleton, describe_left

_T = TypeVar("_T")
_Keys = tuple[Any, ...]


class Pairs(NamedTuple):
    """The bindings take the fields by position. The first four have a member for each pair."""

    dsts: list[Any]
    dst_names: list[str]
    srcs: list[Any]
    """None where the source lacks that array."""
    src_names: list[str]
    extra_names: list[str]
    """Where the destination lacks an array."""
    partners: dict[int, Any]
    """From the id of a source's leaf to the destination's."""

    def call(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Where its errors speak of `dsts` and `srcs`, they get the leaves' paths."""

        def path(found: re.Match[str]) -> str:
            names = self.dst_names if found[1] == "dst" else self.src_names
            return names[int(found[2])] if int(found[2]) < len(names) else "a record's field"

        try:
            return function(self, *arguments)
        except ValueError as error:
            if error.args and isinstance(text := error.args[0], str):
                error.args = (re.sub(r"\b(dst|src)s\[(\d+)\]", path, text), *error.args[1:])
            raise


def is_tree(thing: object) -> bool:
    """False for an array, and for a list that has neither a container nor a `DTensor`."""
    members = thing if isinstance(thing, list | tuple) else [thing]
    return any(has_members(type(each)) or torch.is_distributed(each) for each in members)


class _Leaves:
    """A tree's arrays, by the keys that lead to them."""

    def __init__(self, tree: object, name: str, is_written: bool) -> None:
        self.arrays: dict[_Keys, Any] = {}
        self.left: list[str] = []
        self._name, self._is_written = name, is_written
        self._around: list[int] = []
        self._skeleton = Skeleton(name, None, False)
        self._walk((), tree, False)

    def path(self, keys: _Keys) -> str:
        return self._name + "".join(map(as_step, keys))

    def _walk(self, keys: _Keys, node: Any, in_mover: bool) -> None:
        kind: type = type(node)
        is_array, opener = role_in_place(kind)
        if is_array and is_array(node):
            self.arrays[keys] = node
        elif opener and id(node) not in self._around:  # An object's parts may refer to it.
            if len(keys) > MOST_DEPTH:
                raise ValueError(
                    f"{self.path(keys)} is nested over {MOST_DEPTH} deep; flatten the tree"
                )
            in_mover = in_mover or may_move_itself(kind)
            self._around.append(id(node))
            for key, member in self._members(keys, node, in_mover):
                self._walk((*keys, key), member, in_mover)
            self._around.pop()

    def _members(self, keys: _Keys, node: Any, in_mover: bool) -> Iterable[tuple[Any, Any]]:
        if type(node) is dict:
            return node.items()
        if type(node) is list:
            return enumerate(node)
        if isinstance(node, Mapping) and not isinstance(node, dict):
            items = list(node.items())
            for key, member in items if self._is_written else ():
                if member is not node[key] and holds_arrays(member):
                    raise TypeError(
                        f"{self.path((*keys, key))} is made anew each time, so writing to it would "
                        "change nothing; pass a dict of arrays"
                    )
            return items
        kind: type = type(node)
        opener = (role_within_mover if in_mover else role_in_place)(kind).open
        if not (opened := opener and opener(node, self._skeleton)):
            if holds_arrays(node):
                self.left.append(f"{self.path(keys)} is a {type(node).__name__}")
            return ()
        return (((opened.key_of or int)(i), each) for i, each in enumerate(opened.members))


def refuse_temporaries(tree: object, name: str) -> None:
    """Raises for a mapping that makes its arrays anew each time, so that they cannot be written."""
    _Leaves(tree, name, True)


def _spread_of(tensor: Any) -> str:
    return f"the shape {tuple(tensor.shape)} and placements {tuple(tensor.placements)}"


def _local(leaf: Any) -> Any:
    if jax.is_key(leaf):
        return jax.key_parts(leaf)[0][0]
    return leaf.detach().to_local() if torch.is_distributed(leaf) else leaf


def pair_up(dst: Any, src: Any, strict: bool, names: tuple[str, str] = ("dst", "src")) -> Pairs:
    """It warns the caller's caller of arrays that it cannot reach."""
    to, of = _Leaves(dst, names[0], True), _Leaves(src, names[1], False)
    if left := to.left + of.left:
        warnings.warn(describe_left(left), stacklevel=3)
    extra = [to.path(keys) for keys in of.arrays if strict and keys not in to.arrays]
    pairs = Pairs([], [], [], [], extra, {})
    for keys, target in to.arrays.items():
        if (source := of.arrays.get(keys)) is None and not strict:
            continue
        both = torch.is_distributed(target) and torch.is_distributed(source)
        if both and _spread_of(target) != _spread_of(source):
            raise ValueError(
                f"{of.path(keys)} has {_spread_of(source)}, but {to.path(keys)} has "
                f"{_spread_of(target)}; redistribute it first"
            )
        pairs.dsts.append(_local(target))
        pairs.srcs.append(_local(source))
        pairs.dst_names.append(to.path(keys))
        pairs.src_names.append(of.path(keys))
        pairs.partners.setdefault(id(source), target)
    return pairs
