"""`to_device_async`, and the `Upload` that a `Stash` gives too."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from streamcopy import _core
from streamcopy._interop import current_streams, library_of
from streamcopy._tree.skeleton import Skeleton
from streamcopy._tree.trees import to_device_number

if TYPE_CHECKING:
    from streamcopy._core import _Stream


def _handles(device: int) -> tuple[int, ...]:
    return tuple(handle for handle, _ in current_streams(device))


@lru_cache(16)
def _stream_beside(handles: tuple[int, ...], device: int) -> _core.Stream:
    """It follows those streams, so a stalled one must not share it with another. Its kernels are
    short, and the link may be waiting for them, so they go first."""
    return _core.Stream(device, priority=-100)


class Upload:
    """The result of `to_device_async` or `Stash.restore`, on its way. It may be dropped unread."""

    def __init__(
        self,
        start: Callable[[_core.Stream, list[Any]], list[Any]],
        fill: Callable[[list[Any]], Any],
        device: int,
    ) -> None:
        """`start` returns the arrays and then the Transfer, and `fill` makes the tree of those."""
        # Until a library's stream has waited for the copy, it must not get this memory back.
        self._allocated: list[Any] = []
        self._device, self._homes = device, _handles(device)
        *leaves, transfer = start(_stream_beside(self._homes, device), self._allocated)
        self._transfer: _core.Transfer = transfer
        self._parts: tuple[Callable[[list[Any]], Any], list[Any]] | None = fill, leaves
        self._tree: Any = None
        self._lock = threading.Lock()

    @property
    def captured(self) -> bool:
        """Always False: an upload cannot go into a graph."""
        return False

    def done(self) -> bool:
        """Whether the values have arrived, or the copy has failed."""
        return self._transfer.done()

    def wait(self, timeout: float | None = None) -> None:
        """Block until it is done. Raises TimeoutError after `timeout` seconds, or its own error."""
        self._transfer.wait(timeout)

    def block(self, stream: _Stream = None) -> None:
        """Make a stream wait for it, as `Transfer.block` does."""
        self._transfer.block(stream)

    def result(self) -> Any:
        """Make the current stream wait for it, and return the tree. The host does not wait.

        The arrays then belong to that stream, like any that were made on it. Every call returns the
        same tree.
        """
        with self._lock:
            _core.run_on_device(self._device, self._finish)
            return self._tree

    def _finish(self) -> None:
        if handles := _handles(self._device):
            self._transfer.block()
        if not self._parts:
            return
        fill, leaves = self._parts
        if handles != self._homes:  # Their memory is reused in another stream's order.
            copies = {
                id(each): library_of(type(each)).for_current_stream(each)
                for each in self._allocated
            }
            leaves = [copies.get(id(each), each) for each in leaves]
            for each in handles:
                _core.keep_alive(each, *self._allocated)
        self._allocated.clear()
        self._parts = None
        self._tree = fill(leaves)

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._transfer.__await__()
        return self.result()


def refuse_capture(device: int, message: str) -> None:
    if any(_core.is_capturing(each, device) for each in _handles(device)):
        raise ValueError(message)


def to_device_async(tree: Any, *, like: object = "source", device: object = None) -> Upload:
    """Start `to_device_tree` on a stream of ours, so that it overlaps the work that is queued next.

    It follows what the current stream has queued so far. A pageable source is read during the call,
    and a pinned one may be changed once the `Upload` is done.
    """
    number = _core.device_of_tree(None, to_device_number(device))
    refuse_capture(number, "to_device_async cannot be captured in a graph; use to_device_tree")
    skeleton = Skeleton("tree", lambda: number, False)
    arrays = skeleton.take_apart(tree)
    skeleton.warn()

    def start(stream: _core.Stream, allocated: list[Any]) -> list[Any]:
        return skeleton.naming_leaves(_core.start_upload, arrays, stream, like, number, allocated)

    return Upload(start, skeleton.fill, number)
