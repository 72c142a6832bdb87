"""One slot, and the order of the work on it."""

from collections.abc import Callable
from typing import Any

import streamcopy as sc
from streamcopy import _core
from streamcopy._tree import pending
from streamcopy.torch._devices import current_stream, join
from streamcopy.torch._values import Values
from streamcopy.torch._weights import Weights


class Slot:
    """Device memory that has one layer's weights at a time."""

    def __init__(self, device: Any, memory: Any = None) -> None:
        self.device, self.bytes = device, memory
        self.weights: Weights | None = None
        self.used_at = 0
        """How many layers had run when it last had one."""
        self.saw_streams = False
        """Whether the layer that runs in it has used a stream object."""
        self._last: sc.Transfer | None = None
        """The newest of our calls on it."""
        self._stream = 0
        """The one that was current then."""
        self._is_uploading = False

    def has(self, weights: Weights) -> bool:
        return self.weights is weights and weights.filled is self

    def upload(self, weights: Weights, values: Values) -> None:
        """It follows the current stream. Decoding from the device runs there, as it needs SMs."""
        current, self._is_uploading = current_stream(self.device), True
        stream: sc.Stream | int = current
        if not values.device_nbytes:
            stream = pending.upload_stream((current,), self.device.index or 0)
        if self._last and (values.device_nbytes or self._stream != current):
            self._last.block(stream)
        self._stream, self._last = current, values.upload(weights.slot_bytes, weights.runs, stream)

    def join(self) -> None:
        """Makes the current stream wait for it."""
        if self._last:
            join(self._last, self.device)

    def is_joined(self) -> bool:
        return not self._is_uploading and self._stream == current_stream(self.device)

    def queue(self, call: Callable[..., sc.Transfer], *operands: Any) -> sc.Transfer:
        """Makes the call with the current stream and the operands, after a `join`."""
        self._stream, self._is_uploading = current_stream(self.device), False
        self._last = queued = call(self._stream, *operands)
        if self.device.type != "cuda":
            queued.wait()
        return queued

    def note_streams(self) -> None:
        """Another stream would not wait for the upload, nor would the next upload wait for it."""
        if self._last and not self.saw_streams:
            self._last.wait()
        self.saw_streams = True


class Changes:
    """Pinned memory for what a compressed layer has changed, until the host has looked."""

    def __init__(self, nbytes: int) -> None:
        self.bytes = sc.pinned_empty(nbytes)
        self.marks = sc.pinned_empty(-(-nbytes // _core.checked_part_bytes))
        self.marks[:] = 0
        self.pending: tuple[Values, sc.Transfer] | None = None

    def has_any(self) -> bool:
        if self.pending:
            self.pending[1].wait()
        return self.pending is not None and 1 in self.marks.tobytes()

    def save(self) -> None:
        if not self.pending:
            return
        values = self.pending[0]
        if self.has_any():
            values.leave_stash()
            size, stream = _core.checked_part_bytes, current_stream(values.device)
            starts = (size * self.marks.nonzero()[0]).tolist()
            parts = [slice(each, min(each + size, values.nbytes)) for each in starts]
            pairs = [values.pinned[each] for each in parts], [self.bytes[each] for each in parts]
            sc.copy_batch(*pairs, stream).wait()
            self.marks[:] = 0
        values.save_changes = self.pending = None
