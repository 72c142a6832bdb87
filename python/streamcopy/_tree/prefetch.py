"""`prefetch`.

A thread uploads each batch into one allocation of ours. The consumer's thread then copies it, on
the device, into arrays of its own library. So the thread never touches the consumer's allocator or
its stream, which may be capturing, and the results need no `record_stream`.
"""

from __future__ import annotations

import operator
import os
import re
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Self

from streamcopy import _core
from streamcopy._interop.like import Choice
from streamcopy._tree.trees import Skeleton

_PATIENCE_S = 2.0
_LULL_SHARE = 0.4
_SUPERSEDED = "a newer epoch has taken over this loader's only iterator; use that one"

_Message = tuple[Skeleton, _core.StagedBatch] | BaseException


class _Feeder(threading.Thread):
    """One pass over the batches. It knows nothing of its consumer, which can so be dropped."""

    def __init__(self, batches: Iterable[Any], depth: int, stream: _core.Stream) -> None:
        super().__init__(name="streamcopy-prefetch", daemon=True)
        self.batches = batches
        self.ready: SimpleQueue[_Message] = SimpleQueue()
        self.room: SimpleQueue[None] = SimpleQueue()
        self.stopping = False
        self.superseded = False
        self._depth, self._stream, self._process = depth, stream, os.getpid()
        self._load_s, self._last_taken = 0.0, time.monotonic()
        # On the program's thread: a DataLoader forks, seeds and sets a signal handler here.
        self._source: Iterator[Any] = iter(batches)

    def run(self) -> None:
        try:
            _core.run_on_device(self._stream.device, self._feed)
        except BaseException as error:
            self.ready.put(error)
        finally:
            del self._source, self.batches  # Which ends a DataLoader's workers.
            if self.stopping:
                self._discard()

    def _feed(self) -> None:
        while not self.stopping:
            if not self._depth:
                self._wait_for_room()
                continue
            began = time.monotonic()
            self._depth -= 1
            self._send_next()
            self._load_s = time.monotonic() - began

    def _wait_for_room(self) -> None:
        """A step begins with Python, as in a forward pass, and goes on without the GIL. So a
        quick loader that is ahead leaves the GIL to the start of the step."""
        self.room.get()
        self._depth += 1
        now = time.monotonic()
        lull_s, self._last_taken = _LULL_SHARE * (now - self._last_taken), now
        if self._load_s < lull_s and not (self.stopping or self.ready.empty()):
            with suppress(Empty):
                self.room.put(self.room.get(timeout=lull_s))

    def _send_next(self) -> None:
        skeleton = Skeleton("batch")
        arrays = skeleton.take_apart(next(self._source))
        staged_batch, reading = skeleton.naming_leaves(_core.send, arrays, self._stream)
        if not self.stopping:
            self.ready.put((skeleton, staged_batch))
        reading.wait()  # The loader may reuse a pinned buffer, or one on the device.

    def stop(self) -> None:
        """A loader that is slow to give its batch is left to this thread, which then ends."""
        if self._process != os.getpid():
            return
        self.stopping = True
        self.room.put(None)
        if self is not threading.current_thread():
            self.join(_PATIENCE_S)
        self._discard()

    def _discard(self) -> None:
        with suppress(Empty):
            while True:
                self.ready.get_nowait()
        # For a consumer that did not stop it itself.
        self.ready.put(RuntimeError(_SUPERSEDED) if self.superseded else StopIteration())


def _make_way(batches: object) -> None:
    """Two threads may not be in one iterator, and some loaders have only one."""
    single = hasattr(batches, "__next__") or getattr(batches, "persistent_workers", False)
    for thread in threading.enumerate():
        if not isinstance(thread, _Feeder) or getattr(thread, "batches", None) is not batches:
            continue
        if single and not thread.stopping:
            thread.superseded = True
            thread.stop()
        if thread.stopping:
            thread.join()


class _Epoch:
    def __init__(self, feeder: _Feeder, like: object, spare_stream: _core.Stream) -> None:
        self._feeder, self._like, self._spare_stream = feeder, like, spare_stream
        feeder.start()
        self._stop = weakref.finalize(self, feeder.stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._stop.alive:
            raise StopIteration
        try:
            message = self._feeder.ready.get()
            if isinstance(message, BaseException):
                raise message
            skeleton, staged_batch = message
            batch = skeleton.fill(
                skeleton.naming_leaves(_core.deliver, staged_batch, self._like, self._spare_stream)
            )
        except BaseException:
            message = StopIteration()  # Or the error and this frame would hold each other.
            self.close()
            raise
        self._feeder.room.put(None)
        return batch

    def close(self) -> None:
        self._stop()


class Prefetcher:
    """What `prefetch` returns. Each `iter` starts an epoch."""

    def __init__(
        self, batches: Iterable[Any], depth: int, like: object, device: int | None
    ) -> None:
        self._batches, self._depth, self._like, self._device = batches, depth, like, device
        self._epochs: weakref.WeakSet[_Epoch] = weakref.WeakSet()
        self._streams: list[_core.Stream] = []

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        _make_way(self._batches)
        device = _core.current_device() if self._device is None else self._device
        if not self._streams or self._streams[0].device != device:
            self._streams = [_core.Stream(device), _core.Stream(device)]
        uploads, spare = self._streams
        epoch = _Epoch(_Feeder(self._batches, self._depth, uploads), self._like, spare)
        self._epochs.add(epoch)
        return epoch

    def close(self) -> None:
        """End its epochs, and let go of the batches that were taken ahead."""
        for epoch in list(self._epochs):
            epoch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _to_device_number(device: object) -> int | None:
    if device is None:
        return None
    named = re.fullmatch(r"cuda(?::(\d+))?|(\d+)", str(device))
    if not named:
        raise ValueError(f"device is {device!r}; pass a number, 'cuda:N' or such a torch.device")
    number = named[1] or named[2]
    return int(number) if number else None


def prefetch(
    batches: Iterable[Any], *, depth: int = 2, like: object = "source", device: object = None
) -> Prefetcher:
    """Iterate over batches on the GPU, while a thread takes and uploads the next `depth`.

    Each batch is a tree, as for `to_device_tree`, and is ready for use on its library's current
    stream. The loader may reuse its buffers. `device` defaults to the current one at each epoch.
    """
    if not (hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")):
        raise TypeError(f"batches is a {type(batches).__name__}; pass an iterable")
    if isinstance(depth, bool) or not hasattr(depth, "__index__"):
        raise TypeError(f"depth is {depth!r}; pass an integer")
    if depth < 1:
        raise ValueError(f"depth is {depth}; at least one batch must be taken ahead")
    Choice(like, on_host=False)
    return Prefetcher(batches, operator.index(depth), like, _to_device_number(device))
