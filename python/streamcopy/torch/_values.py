"""The values of some storages that have left the GPU. Their tensors own them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

import streamcopy as sc
from streamcopy import _core
from streamcopy._interop.torch_storages import forbid_access, storage_id, within
from streamcopy.torch import _devices
from streamcopy.torch._storages import ALIGNMENT, Storage, as_bytes, data_over, dtype_of, set_data

CODED_TYPES = torch.bfloat16, torch.float32
_TILE_BYTES = 4096  # A stash compresses whole tiles, and the rest would take a copy of its own.
_COMPRESSED = (
    "streamcopy keeps this tensor compressed, and only Python code can bring it back; pass "
    "compress=False to offload or sleep"
)
_AHEAD = (
    "streamcopy is uploading this tensor for a layer that runs soon, and only Python code can "
    "stop that; pass tensor.detach(), or pass compress=False and ahead=0 to offload"
)


def _coded_type(storage: Storage) -> Any:
    dtype = dtype_of(next(iter(storage.tensors.values())))
    fits = dtype in CODED_TYPES and storage.bytes.nbytes % dtype.itemsize == 0
    return dtype if fits else torch.uint8


class Values:
    """They lie side by side in pinned memory, or else are compressed in a stash.

    Once they are in pinned memory they stay at that address. It holds no tensor of the program's.
    """

    def __init__(self, storages: list[Storage], lock: Any) -> None:
        """It sorts the storages into its own order. `take` then reads them."""
        storages.sort(key=lambda each: str(_coded_type(each)))
        self.lock, self.device = lock, storages[0].bytes.device
        self.ranges: list[slice] = []
        self._runs: list[tuple[slice, Any]] = []
        self.nbytes = 0
        for dtype, alike in itertools.groupby(storages, _coded_type):
            start = self.nbytes
            for each in alike:
                self.ranges.append(slice(self.nbytes, self.nbytes + each.bytes.nbytes))
                self.nbytes += each.bytes.nbytes + -each.bytes.nbytes % ALIGNMENT
            self.nbytes += -self.nbytes % _TILE_BYTES
            self._runs.append((slice(start, self.nbytes), dtype))
        self.stash: _core.StashedArrays | None = None
        self.pinned: Any = None
        self.host: list[Any] = []
        """Each storage in `pinned`."""
        self.guards: list[Any] = []
        """For each storage, one that raises. A tensor has it while its values are out of reach."""
        self._numbers: dict[int | None, tuple[int, Any]] = {}  # It keeps each id from being reused.
        self.was_used = False
        """Whether code outside their layer has used them since it last ran."""
        self.addresses_out: set[int] = set()
        """The storages whose address other code may have."""
        self.save_changes: Callable[[], None] | None = None
        """Set while a layer may have changed them since they were compressed."""
        self.layer: Callable[[], Any] | None = None
        """For offloaded ones: a weak reference to their `Weights`."""
        self.device_nbytes = 0
        """Those of a stash on the device."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # For a copy of a tensor's attributes.

    @property
    def host_nbytes(self) -> int:
        return self.stash.host_nbytes if self.stash else self.tensor_nbytes

    @property
    def tensor_nbytes(self) -> int:
        return sum(each.stop - each.start for each in self.ranges)

    def _stream(self) -> int:
        return _devices.current_stream(self.device)

    def storages_in(self, memory: Any) -> list[Any]:
        return [as_bytes(memory.untyped_storage()[each]) for each in self.ranges]

    def runs_in(self, memory: Any) -> list[Any]:
        """The few arrays that a stash has for it, which are quick to restore."""
        return [memory[each].view(dtype) for each, dtype in self._runs]

    def take(self, storages: Sequence[Storage], stash_on: str | None, as_runs: bool) -> sc.Transfer:
        """What does not shrink goes to the host. `as_runs` takes as much device memory again."""
        stream, sources = self._stream(), [each.bytes for each in storages]
        if stash_on and any(dtype is not torch.uint8 for _, dtype in self._runs):
            arrays = [each.bytes.view(_coded_type(each)) for each in storages]
            if as_runs:
                memory = _devices.device_bytes(self.nbytes, self.device)
                sc.copy_batch(self.storages_in(memory), sources, stream).wait()
                arrays = self.runs_in(memory)
            stash, taken = _core.stash_leaves(arrays, stream, True, stash_on)
            if stash.host_nbytes + stash.device_nbytes < stash.nbytes * 0.98:
                self.stash, self.device_nbytes, self._as_runs = stash, stash.device_nbytes, as_runs
                self.make_guards(_COMPRESSED)
                return taken
            taken.wait()
        self._pin(_devices.host_bytes(self.nbytes, self.device))
        return sc.copy_batch(self.host, sources, stream)

    def _pin(self, memory: Any) -> None:
        self.pinned, self.host = memory, self.storages_in(memory)
        self._numbers |= {storage_id(each): (i, each) for i, each in enumerate(self.host)}

    def make_guards(self, message: str = _AHEAD) -> None:
        if not self.guards:
            sizes = (each.stop - each.start for each in self.ranges)
            guards = [as_bytes(_devices.storage_without_values(n, self.device)) for n in sizes]
            for each in guards:
                forbid_access(each, message)
            self._numbers |= {storage_id(each): (i, each) for i, each in enumerate(guards)}
            self.guards = guards

    @property
    def at_rest(self) -> list[Any]:
        """The storages that its tensors have while nothing uses them."""
        return self.guards if self.stash else self.host

    def number_of(self, tensor: Any) -> int | None:
        """That of its storage, or None if it has been given other memory."""
        return self._numbers.get(storage_id(tensor), (None,))[0]

    def host_at(self, number: int) -> Any:
        return self.host[number] if self.host else None

    def copy_to(self, memory: dict[int, Any]) -> sc.Transfer:
        """Into a tensor of bytes for each of some storages."""
        stream = self._stream()
        if self.stash and not self._as_runs:
            return self.stash.restore_bytes(stream, [*map(memory.get, range(len(self.ranges)))])
        self.decompress()
        return sc.copy_batch([*memory.values()], [self.host[i] for i in memory], stream)

    def upload(self, memory: Any, runs: list[Any], stream: sc.Stream | int) -> sc.Transfer:
        """Into `nbytes` of memory that has those `runs_in` it. It follows the current stream."""
        if self.stash:
            return self.stash.restore_bytes(stream, runs)
        return sc.copy(memory, self.pinned, stream)

    def move_stash(self, place: str) -> None:
        """It passes through `nbytes` of device memory."""
        memory, stream = _devices.device_bytes(self.nbytes, self.device), self._stream()
        self.upload(memory, runs := self.runs_in(memory), stream).wait()
        stash, taken = _core.stash_leaves(runs, stream, True, place)
        taken.wait()
        self.stash, self.device_nbytes = stash, stash.device_nbytes

    def decompress(self) -> None:
        """Brings them into pinned memory, with a layer's last changes."""
        if self.save_changes:
            self.save_changes()
        self.leave_stash()

    def leave_stash(self) -> None:
        if not self.stash:
            return
        memory = _devices.host_bytes(self.nbytes, self.device)
        if self._as_runs:
            self.upload(memory, self.runs_in(memory), self._stream()).wait()
        else:
            self.copy_to(dict(enumerate(self.storages_in(memory)))).wait()
        self._pin(memory)
        self.was_used, self.stash, self.device_nbytes = True, None, 0

    def lend(self, tensor: Any, with_address: bool = False) -> None:
        """Puts one of its tensors over the pinned memory, where any code can use it."""
        if (number := self.number_of(tensor)) is None:
            return
        self.decompress()
        self.was_used = True
        if with_address:
            self.addresses_out.add(number)
        if storage_id(tensor) != storage_id(self.host[number]):
            set_data(tensor, data_over(self.host[number], tensor))


def holding(values: Iterable[Values], call: Callable[[], Any]) -> Any:
    """Makes the call while no other thread moves or uses those values."""
    for lock in sorted({each.lock for each in values}, key=id):
        call = partial(within, lock, call)
    return call()
