"""Taking the arrays out of a tree, and building the same nesting around others."""

from __future__ import annotations

import re
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from streamcopy._tree.containers import Opened, as_step
from streamcopy._tree.roles import Role, holds_arrays, role_of, role_within_mover

MOST_DEPTH = 100

_T = TypeVar("_T")


def describe_left(left: list[str]) -> str:
    others = f" (as with {len(left) - 1} more)" if len(left) > 1 else ""
    return (
        f"{left[0]}, which passes through with the arrays that it holds{others}; pass those in a "
        "container, such as a module's state_dict()"
    )


class _Branch:
    """A new container. A plain `dict` or `list` is its own `members`, and has nothing to `make`."""

    __slots__ = ("depth", "key", "key_of", "make", "members", "outer", "result")

    def __init__(self, outer: _Branch | None, key: Any, members: Any) -> None:
        self.outer, self.key, self.members, self.result = outer, key, members, members
        self.depth: int = outer.depth + 1 if outer else 0
        self.make: Callable[[list[Any]], Any] | None = None
        self.key_of: Callable[[int], object] | None = None


class Skeleton:
    """A tree as it is now, without its arrays. It can be filled once."""

    __slots__ = (
        "_left",
        "_name",
        "_numbers",
        "_places",
        "_role_of",
        "_root",
        "_seen",
        "_unmade",
        "gpu",
        "is_snapshot",
    )

    def __init__(
        self,
        name: str,
        gpu: Callable[[], int] | None,
        is_snapshot: bool,
        roles: Callable[[type], Role] = role_of,
    ) -> None:
        """`gpu` says where the arrays go, unless that is the host. The sources of a snapshot may
        change before it is filled."""
        self._name, self.gpu, self.is_snapshot, self._role_of = name, gpu, is_snapshot, roles
        self._places: list[tuple[_Branch, Any]] = []
        self._numbers: list[int] | None = None  # Each place's array, if any appears twice.
        self._unmade: list[tuple[_Branch, Any, _Branch]] = []  # Each after those within it.
        self._left: list[str] = []
        self._seen: dict[int, tuple[_Branch, object]] = {}

    def within_mover(self) -> Skeleton:
        """One that opens every object on the way to an array, and calls no `to`."""
        return type(self)("", self.gpu, self.is_snapshot, role_within_mover)

    def take_apart(self, tree: object) -> list[Any]:
        """Returns each array once."""
        arrays: list[Any] = []
        self._root = _Branch(None, None, [tree])
        self._walk(self._root, arrays)
        self._seen.clear()
        if len(set(map(id, arrays))) == len(arrays):
            return arrays
        distinct = {id(each): each for each in arrays}
        numbers = {key: number for number, key in enumerate(distinct)}
        self._numbers = [numbers[id(each)] for each in arrays]
        return list(distinct.values())

    def _walk(self, branch: _Branch, arrays: list[Any]) -> None:
        members, places = branch.members, self._places
        kind: Any = None
        for key, node in members.items() if type(members) is dict else enumerate(members):
            if type(node) is not kind:
                kind = type(node)
                is_array, opener = self._role_of(kind)
            if is_array and is_array(node):
                arrays.append(node)
                places.append((branch, key))
                members[key] = None
            elif opener and (inner := self._enter(branch, key, node, opener, arrays)):
                members[key] = inner.result
                if inner.make:
                    self._unmade.append((branch, key, inner))

    def _enter(
        self,
        outer: _Branch,
        key: Any,
        node: Any,
        opener: Callable[[Any, Skeleton], Opened | None],
        arrays: list[Any],
    ) -> _Branch | None:
        """Returns its new container, or None if there is nothing more to do for it."""
        if id(node) in self._seen:
            return self._meet_again(outer, key, self._seen[id(node)][0])
        if type(node) is dict or type(node) is list:
            branch = _Branch(outer, key, node.copy())
        elif type(node) is weakref.ref:  # As from a graph's store to the graph.
            known = self._seen.get(id(node()))
            if known and known[0].result is not None:
                outer.members[key] = weakref.ref(known[0].result)
            return None
        elif opened := self._open(outer, key, node, opener):
            branch = _Branch(outer, key, opened.members)
            _, branch.make, branch.key_of, branch.result, _ = opened
        else:
            if holds_arrays(node):
                self._left.append(f"{self._path(outer, key)} is a {type(node).__name__}")
            return None
        if branch.depth > MOST_DEPTH and branch.members:
            raise ValueError(
                f"{self._path(outer, key)} is nested over {MOST_DEPTH} deep; flatten the tree"
            )
        self._seen[id(node)] = branch, node  # Or another object could get its id.
        self._walk(branch, arrays)
        return branch

    def _open(
        self, outer: _Branch, key: Any, node: Any, opener: Callable[[Any, Skeleton], Opened | None]
    ) -> Opened | None:
        try:
            return opener(node, self)
        except Exception as error:
            if self._name:
                error.add_note(f"while reading {self._path(outer, key)}")
            raise

    def _meet_again(self, outer: _Branch, key: Any, known: _Branch) -> _Branch | None:
        around: _Branch | None = outer
        while around and around is not known:
            around = around.outer
        if not around:
            return known
        # An object's parts may refer to it. A cycle of plain containers is a mistake.
        if known.result is None or (self._name and not known.make):
            raise ValueError(
                f"{self._path(outer, key)} is {self._path(known.outer, known.key)} again; "
                "a tree cannot have a cycle"
            )
        outer.members[key] = known.result
        return None

    def warn(self, given: set[str] | None = None) -> None:
        """Tells the caller's caller of arrays that do not move, unless it is in `given`."""
        if not self._left:
            return
        text = describe_left(self._left)
        if text not in (given or ()):
            warnings.warn(text, stacklevel=3)
        if given is not None:
            given.add(text)

    def fill(self, arrays: Sequence[object]) -> Any:
        if self._numbers:
            arrays = [arrays[each] for each in self._numbers]
        for (branch, key), each in zip(self._places, arrays, strict=True):
            branch.members[key] = each
        for outer, key, inner in self._unmade:
            if make := inner.make:
                try:
                    inner.result, inner.make = make(inner.members), None
                except Exception as error:
                    error.add_note(f"while making {self._path(outer, key)} again")
                    raise
            outer.members[key] = inner.result
        return self._root.members[0]

    def naming_leaves(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Calls a function that knows the arrays as `srcs`, and gives its errors their paths."""
        try:
            return function(*arguments)
        except (TypeError, ValueError) as error:
            if error.args and isinstance(text := error.args[0], str):
                named = re.sub(r"\bsrcs\[(\d+)\]", lambda at: self.path_of_array(int(at[1])), text)
                error.args = (named, *error.args[1:])
            raise

    def numbers_by_path(self) -> dict[str, int]:
        """For each place that has an array, its number."""
        paths = (self._path(*each) for each in self._places)
        return dict(zip(paths, self._numbers or range(len(self._places)), strict=True))

    def path_of_array(self, number: int) -> str:
        return self._path(*self._places[self._numbers.index(number) if self._numbers else number])

    def _path(self, branch: Any, key: Any) -> str:
        if branch.outer is None:
            return self._name
        key = branch.key_of(key) if branch.key_of else key
        return self._path(branch.outer, branch.key) + as_step(key)
