"""A skeleton that can be filled any number of times."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from streamcopy._tree.containers import Opened
from streamcopy._tree.roles import Role
from streamcopy._tree.skeleton import Skeleton


class _Leaf:
    """Stands for an array."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Container:
    """Stands for anything that was opened, but a plain `dict` or `list`."""

    def __init__(self, opened: Opened) -> None:
        self._opened = opened

    def fill(self, members: list[Any]) -> _Container:
        self._opened = self._opened._replace(members=members)
        return self

    def open(self, _: Skeleton) -> Opened:
        members, anew = list(self._opened.members), self._opened.anew
        return anew(members) if anew else self._opened._replace(members=members)


_ROLES = {
    _Leaf: Role(bool),
    _Container: Role(None, _Container.open),
    # A skeleton opens these itself.
    **dict.fromkeys((dict, list, weakref.ref), Role(None, lambda *_: None)),
}


class ReusableSkeleton(Skeleton):
    """It keeps a tree of stand-ins, and takes that apart again for each result."""

    __slots__ = ("_stand_ins",)

    def take_apart(self, tree: object) -> list[Any]:
        arrays = super().take_apart(tree)
        self._stand_ins = super().fill([_Leaf(i) for i in range(len(arrays))])
        return arrays

    def _open(
        self, outer: Any, key: Any, node: Any, opener: Callable[[Any, Skeleton], Opened | None]
    ) -> Opened | None:
        if not (opened := super()._open(outer, key, node, opener)):
            return None
        stand_in = _Container(opened)
        return opened._replace(
            make=stand_in.fill, result=None if opened.result is None else stand_in
        )

    def fill(self, arrays: Sequence[object]) -> Any:
        again = Skeleton(self._name, self.gpu, False, lambda kind: _ROLES.get(kind, Role()))
        return again.fill([arrays[each.number] for each in again.take_apart(self._stand_ins)])
