"""`to_host_async`."""

from __future__ import annotations

import threading
from collections.abc import Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from streamcopy import _core
from streamcopy._tree.trees import Skeleton

if TYPE_CHECKING:
    from streamcopy._core import _Stream

LEAST_SNAPSHOT_BYTES = 64 << 20


class _Drain:
    """A thread that brings a snapshot on the device to the host. It acts as a `Transfer`."""

    def __init__(self, taken: _core.Transfer, pairs: list[tuple[Any, _core.DeviceArray]]) -> None:
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()  # A cancelled `await` then leaves it alone.
        threading.Thread(
            target=self._run, args=(taken, pairs), name="streamcopy-download", daemon=True
        ).start()

    def _run(self, taken: _core.Transfer, pairs: list[tuple[Any, _core.DeviceArray]]) -> None:
        try:
            taken.wait()  # So that it takes no staging memory while the program's stream is busy.
            stream = _core.Stream(pairs[0][1].device)
            _core.copy_batch(
                [each[0] for each in pairs], [each[1] for each in pairs], stream
            ).wait()
        except Exception as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)
        finally:
            pairs.clear()

    def done(self) -> bool:
        return self._ended.done()

    def wait(self, timeout: float | None = None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout is {timeout}; pass zero or more seconds, or None")
        try:
            self._ended.result(None if timeout is None else min(timeout, threading.TIMEOUT_MAX))
        except TimeoutError:
            raise TimeoutError(
                f"the download has not ended after {timeout} s; you can wait again"
            ) from None

    def __await__(self) -> Generator[Any]:
        import asyncio

        return asyncio.wrap_future(self._ended).__await__()


class Download:
    """The result of `to_host_async`, on its way. `await` gives it too."""

    def __init__(
        self, work: _core.Transfer | _Drain, skeleton: Skeleton, leaves: list[Any]
    ) -> None:
        self._work = work
        self._parts: tuple[Skeleton, list[Any]] | None = skeleton, leaves
        self._tree: Any = None
        self._lock = threading.Lock()

    @property
    def captured(self) -> bool:
        """Always False: a download cannot go into a graph."""
        return False

    def done(self) -> bool:
        """Whether the values have arrived, or the copy has failed."""
        return self._work.done()

    def wait(self, timeout: float | None = None) -> None:
        """Block until it is done. Raises TimeoutError after `timeout` seconds, or its own error."""
        self._work.wait(timeout)

    def result(self, timeout: float | None = None) -> Any:
        """`wait`, and return the tree. Every call returns the same one."""
        self.wait(timeout)
        with self._lock:
            if self._parts:
                skeleton, leaves = self._parts
                self._tree = skeleton.fill([wrap(each) if wrap else each for each, wrap in leaves])
                self._parts = None
        return self._tree

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._work.__await__()
        return self.result()


def to_host_async(tree: Any, stream: _Stream = None, *, like: object = "source") -> Download:
    """Start copying an array, or those in nested containers, to the host.

    The result has the values as of this call: later work on the arrays' own streams waits until
    they have been read. Arrays that are on the host already are copied during the call.
    """
    skeleton = Skeleton("tree")
    arrays = skeleton.take_apart(tree)
    leaves, taken, later = skeleton.naming_leaves(
        _core.start_download, arrays, stream, like, LEAST_SNAPSHOT_BYTES
    )
    return Download(_Drain(taken, later) if later else taken, skeleton, leaves)
