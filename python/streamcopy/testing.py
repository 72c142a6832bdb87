"""Tools for hunting races. They work on a GPU and on the simulator."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from streamcopy import _core

if TYPE_CHECKING:
    from streamcopy._core import _Stream

__all__ = ["Graph", "capture", "stall"]


@contextmanager
def stall(stream: _Stream, timeout: float = 10.0) -> Iterator[None]:
    """Hold the stream until the block ends: what is queued inside runs only after it.

    After `timeout` seconds a watchdog lets the stream go, and the block raises `TimeoutError`.
    """
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout is {timeout}; pass a finite number of seconds above zero")
    held = _core.Stall(stream, int(min(timeout, 1e9) * 1e9))
    try:
        yield
    finally:
        in_time = held.release()
    if not in_time:
        raise TimeoutError(
            f"the watchdog let the stream go after {timeout} s; something in the block waited "
            "for the stalled stream, or the block needs a longer timeout"
        )


class Graph:
    """An executable graph. It holds the captured operands until it is closed or dropped."""

    def __init__(self, native: _core.Graph, stream: _Stream) -> None:
        self._native = native
        self._stream = stream

    def launch(self, stream: _Stream = None) -> None:
        """Queue one run, by default on the stream that it was captured from."""
        self._native.launch(self._stream if stream is None else stream)

    def close(self) -> None:
        """Destroy the executable. Launches that are already queued still run."""
        self._native.close()


@contextmanager
def capture(
    stream: _Stream, mode: Literal["global", "thread_local", "relaxed"] = "global"
) -> Iterator[Graph]:
    """Capture what the block queues on the stream. The graph can be launched after the block."""
    native = _core.Graph(stream, mode)
    try:
        yield Graph(native, stream)
    except BaseException:
        native.close()
        raise
    native.finish()
