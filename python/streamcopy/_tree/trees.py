"""`to_device_tree`, `copy_tree` and `pinned_like`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from streamcopy import _core
from streamcopy._interop.like import Choice, wrapper_for_pinned
from streamcopy._tree.pairs import pair_up
from streamcopy._tree.skeleton import Skeleton

if TYPE_CHECKING:
    from streamcopy._core import _Read, _Stream


def to_device_number(device: object) -> int | None:
    if device is None:
        return None
    named = re.fullmatch(r"cuda(?::(\d+))?|(\d+)", str(device))
    if not named:
        raise ValueError(f"device is {device!r}; pass a number, 'cuda:N' or such a torch.device")
    number = named[1] or named[2]
    return int(number) if number else None


def to_device_tree(
    tree: Any,
    stream: _Stream = None,
    *,
    read: _Read = "auto",
    like: object = "source",
    device: object = None,
    keep_ties: bool = False,
) -> Any:
    """Copy the arrays in nested containers to the GPU, and return the same nesting.

    Small arrays share one transfer, and each result has its own memory. Leaves that are the same
    view of the same memory cross the link once, and with `keep_ties` share their result. Arrays
    that are on a GPU already, and leaves that are no arrays, pass through. See `to_device`.
    """
    number = to_device_number(device)
    skeleton = Skeleton("tree", lambda: _core.device_of_tree(stream, number), False)
    arrays = skeleton.take_apart(tree)
    skeleton.warn()
    return skeleton.fill(
        skeleton.naming_leaves(_core.upload_leaves, arrays, stream, read, like, number, keep_ties)
    )


def copy_tree(
    dst: Any,
    src: Any,
    stream: _Stream = None,
    *,
    cast: bool = False,
    strict: bool = True,
    read: _Read = "auto",
) -> _core.Transfer:
    """Copy each array of `src` into the one that `dst` has at the same key or position.

    It works in any direction, with the promises of `copy`, and checks all of both trees before it
    queues anything. With `strict`, each array needs a partner, though one will do for a set of tied
    destinations. With `cast`, the GPU converts between floating-point dtypes, or from uint8.
    """
    if not isinstance(strict, bool):
        raise TypeError(f"strict is {strict!r}; pass True or False")
    return pair_up(dst, src, strict).call(_core.copy_leaves, stream, cast, read)


def prepare_trees(dst: Any, src: Any, read: _Read, cast: bool) -> _core.Prepared:
    return pair_up(dst, src, True).call(_core.prepare_leaves, read, cast)


def pinned_like(tree: Any, *, like: object = "source") -> Any:
    """Return the same nesting, with new arrays in pinned memory that are not initialised.

    They have their sources' shapes, dtypes, dense layouts and ties, and share one allocation.
    """
    Choice(like, on_host=True)
    skeleton = Skeleton("tree", None, False)
    arrays = skeleton.take_apart(tree)
    skeleton.warn()

    def allocate() -> list[object]:
        results: dict[int, object] = {}
        pinned = _core.pinned_leaves(arrays)
        for i, (source, each) in enumerate(zip(arrays, pinned, strict=True)):
            wrap = wrapper_for_pinned(like, type(source), each.dtype, f"srcs[{i}]")
            results.setdefault(id(each), wrap(each))
        return [results[id(each)] for each in pinned]

    return skeleton.fill(skeleton.naming_leaves(allocate))
