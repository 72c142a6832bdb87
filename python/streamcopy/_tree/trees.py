"""Trees: nested containers whose arrays move."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from streamcopy import _core
from streamcopy._tree.containers import PLAIN, Field, Make, Opened, role_of

if TYPE_CHECKING:
    from streamcopy._core import _Read, _Stream

MOST_DEPTH = 100

_T = TypeVar("_T")


class _Branch:
    __slots__ = ("depth", "identity", "keys", "make", "members", "parent", "position")

    def __init__(self, opened: Opened, parent: _Branch | None, position: int, node: object) -> None:
        self.members = opened[0]
        self.make: Make = opened[1]
        self.keys = opened[2]
        self.parent, self.position, self.identity = parent, position, id(node)
        self.depth: int = parent.depth + 1 if parent else 0


class Skeleton:
    """A tree as it is now, without its arrays. It can be filled once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._root = _Branch(([], list, None), None, 0, None)
        self._branches: list[_Branch] = []  # Each after those within it.
        self._places: list[tuple[_Branch, int, int]] = []  # The last number is the array's.

    def take_apart(self, tree: object) -> list[Any]:
        """Returns each array once."""
        arrays: list[Any] = []
        self._root.members.append(tree)
        self._walk(self._root, arrays, {})
        return arrays

    def _walk(self, branch: _Branch, arrays: list[Any], numbers: dict[int, int]) -> None:
        members, places = branch.members, self._places
        kind: Any = None
        for position, node in enumerate(members):
            if type(node) is not kind:
                kind = type(node)
                role = role_of(kind)
            if role == "other":
                continue
            if (
                role == "array"
                or (role == "numpy" and node.dtype.kind not in "SUT")
                or (role == "unknown" and hasattr(node, "__cuda_array_interface__"))
            ):
                number = numbers.setdefault(id(node), len(arrays))
                if number == len(arrays):
                    arrays.append(node)
                places.append((branch, position, number))
                members[position] = None
            elif not isinstance(role, str):
                self._check_nesting(branch, position, node)
                inner = _Branch(role(node), branch, position, node)
                before = len(places), len(self._branches)
                self._walk(inner, arrays, numbers)
                if kind in PLAIN or len(places) > before[0]:
                    members[position] = None
                    self._branches.append(inner)
                else:  # It has no array, and may be anything from a config to `os.environ`.
                    del self._branches[before[1] :]

    def _check_nesting(self, branch: _Branch, position: int, node: object) -> None:
        outer = branch
        while outer.parent:
            if outer.identity == id(node):
                raise ValueError(
                    f"{self._path(branch, position)} is {self._path(outer.parent, outer.position)} "
                    "again; a tree cannot have a cycle"
                )
            outer = outer.parent
        if branch.depth == MOST_DEPTH:
            raise ValueError(
                f"{self._path(branch, position)} is nested over {MOST_DEPTH} deep; flatten the tree"
            )

    def fill(self, arrays: Sequence[object]) -> Any:
        for branch, position, number in self._places:
            branch.members[position] = arrays[number]
        for branch in self._branches:
            assert branch.parent
            try:
                branch.parent.members[branch.position] = branch.make(branch.members)
            except TypeError as error:
                raise TypeError(
                    f"{self._path(branch.parent, branch.position)} cannot be made again with "
                    f"other members ({error}); pass a dict or a list in its place"
                ) from error
        return self._root.members[0]

    def naming_leaves(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Calls a function that knows the arrays as `srcs`, and gives its errors their paths."""
        try:
            return function(*arguments)
        except (TypeError, ValueError) as error:
            if error.args and isinstance(error.args[0], str):
                named = re.sub(r"\bsrcs\[(\d+)\]", self._path_of_array, error.args[0])
                error.args = (named, *error.args[1:])
            raise

    def _path_of_array(self, match: re.Match[str]) -> str:
        paths = (self._path(*place) for *place, number in self._places if number == int(match[1]))
        return next(paths, match[0])

    def _path(self, branch: Any, position: Any) -> str:
        if branch.parent is None:
            return self._name
        key = position if branch.keys is None else branch.keys[position]
        shown = json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)
        step = f".{key}" if isinstance(key, Field) else f"[{shown}]"
        return self._path(branch.parent, branch.position) + step


def to_device_tree(
    tree: Any, stream: _Stream = None, *, read: _Read = "auto", like: object = "source"
) -> Any:
    """Copy the arrays in nested containers to the GPU, and return the same nesting.

    Small arrays share one transfer, and each result has its own memory. Arrays that are on a GPU
    already, and leaves that are no arrays, pass through. See `to_device`.
    """
    skeleton = Skeleton("tree")
    arrays = skeleton.take_apart(tree)
    return skeleton.fill(skeleton.naming_leaves(_core.upload_leaves, arrays, stream, read, like))
