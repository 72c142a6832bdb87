"""`to_host_async`."""

from __future__ import annotations

import os
import threading
from collections.abc import Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np

from streamcopy import _core
from streamcopy._interop import jax
from streamcopy._tree.pairs import pair_up
from streamcopy._tree.roles import role_in_place
from streamcopy._tree.skeleton import Skeleton

if TYPE_CHECKING:
    from streamcopy._core import _Stream

LEAST_SNAPSHOT_BYTES = 64 << 20
_LEAST_THREAD_BYTES = 4 << 20

_Pairs = list[tuple[Any, Any]]


class _Drain:
    """A thread that fills the results, from pinned or device memory. It acts as a `Transfer`."""

    def __init__(self, taken: _core.Transfer, device: int, *rounds: _Pairs) -> None:
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()  # A cancelled `await` then leaves it alone.
        threading.Thread(
            target=self._run, args=(taken, device, rounds), name="streamcopy-download", daemon=True
        ).start()

    def _run(self, taken: _core.Transfer, device: int, rounds: tuple[_Pairs, ...]) -> None:
        try:
            taken.wait()  # So that it takes no staging memory while the program's stream is busy.
            stream = _core.Stream(device)
            for pairs in filter(None, rounds):
                _core.copy_batch(
                    (dst for dst, _ in pairs), (src for _, src in pairs), stream
                ).wait()
        except Exception as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)
        finally:
            for pairs in rounds:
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
        self, work: _core.Transfer | _Drain, skeleton: Skeleton, leaves: list[Any], last: _Pairs
    ) -> None:
        self._work = work
        self._parts: tuple[Skeleton, list[Any], _Pairs] | None = skeleton, leaves, last
        self._tree: Any = None
        self._lock = threading.Lock()
        self._process = os.getpid()

    @property
    def captured(self) -> bool:
        """Always False: a download cannot go into a graph."""
        return False

    def _is_whole(self) -> bool:
        if self._parts and self._process != os.getpid():
            _core.current_device()  # It raises in a forked child, where nothing would arrive.
        return not self._parts

    def done(self) -> bool:
        """Whether the values have arrived, or the copy has failed."""
        return self._is_whole() or self._work.done()

    def wait(self, timeout: float | None = None) -> None:
        """Block until it is done. Raises TimeoutError after `timeout` seconds, or its own error."""
        if self._process != os.getpid() and self._is_whole():
            return
        self._work.wait(timeout)
        with self._lock:
            if not self._parts:
                return
            skeleton, leaves, last = self._parts
            for dst, src in last:
                np.copyto(dst, src)
            results = {id(each): wrap(each) if wrap else each for each, wrap in leaves}
            self._tree = skeleton.fill([results[id(each)] for each, _ in leaves])
            self._parts = None

    def result(self, timeout: float | None = None) -> Any:
        """`wait`, and return the tree. Every call returns the same one."""
        self.wait(timeout)
        return self._tree

    def __await__(self) -> Generator[Any, None, Any]:
        if not self._is_whole():
            yield from self._work.__await__()
        return self.result()


def _download_into(out: Any, tree: Any, stream: _Stream) -> Download:
    skeleton = Skeleton("tree", None, True, role_in_place)
    arrays = skeleton.take_apart(tree)
    pairs = pair_up(out, tree, True, ("out", "tree"))
    leaves = [(pairs.partners.get(id(each)), None) for each in arrays]
    if not pairs.extra_names and any(each is None for each, _ in leaves):
        raise ValueError(
            "tree makes some of its arrays each time that they are asked for, or has some beside "
            "a mapping's items; pass them in a dict"
        )
    taken = pairs.call(_core.download_leaves, stream)
    if any(map(jax.is_on_a_gpu, pairs.srcs)):  # The next step may donate them.
        taken.wait()
    return Download(taken, skeleton, leaves, [])


def to_host_async(
    tree: Any,
    stream: _Stream = None,
    *,
    like: object = "source",
    out: Any = None,
    keep_ties: bool = False,
) -> Download:
    """Start copying an array, or those in nested containers, to the host.

    The result has the values as of this call: later work on the arrays' own streams waits until
    they have been read. Arrays that are on the host already are copied during the call. Leaves that
    are the same view of the same memory cross the link once, and with `keep_ties` share their
    result. With `out`, such as a tree from `pinned_like`, the result has its arrays, and nothing is
    allocated on either side.
    """
    if out is not None:
        if keep_ties or not (isinstance(like, str) and like == "source"):
            raise TypeError("the results are the arrays of out; leave like and keep_ties out")
        return _download_into(out, tree, stream)
    skeleton = Skeleton("tree", None, True)
    arrays = skeleton.take_apart(tree)
    skeleton.warn()
    may_be_held = jax.replace_with_copies(arrays)
    leaves, taken, arrivals, repeats = skeleton.naming_leaves(
        _core.start_download, arrays, stream, like, keep_ties, LEAST_SNAPSHOT_BYTES
    )
    if not may_be_held:
        taken.wait()
    sources = [src for _, src in arrivals]
    if sources and isinstance(sources[0], _core.DeviceArray):
        return Download(_Drain(taken, sources[0].device, arrivals, repeats), skeleton, leaves, [])
    if sum(dst.nbytes for dst, _ in arrivals + repeats) >= _LEAST_THREAD_BYTES:
        drain = _Drain(taken, _core.current_device(), arrivals, repeats)
        return Download(drain, skeleton, leaves, [])
    return Download(taken, skeleton, leaves, arrivals + repeats)
