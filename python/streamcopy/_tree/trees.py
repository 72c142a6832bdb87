"""`to_device_tree`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from streamcopy import _core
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
