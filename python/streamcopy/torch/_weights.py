"""One offloaded layer's tensors, and the data that they get at rest and in a slot."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from itertools import repeat
from typing import Any

from torch import Tensor, nn

from streamcopy import _core
from streamcopy._interop.torch import own_class
from streamcopy._interop.torch_storages import (
    forbid_access,
    is_held_by_python_alone,
    other_holders,
    plainly,
    storage_id,
)
from streamcopy.torch._devices import device_bytes, synchronize
from streamcopy.torch._layers import Place, own_tensors
from streamcopy.torch._moves import bring_back, hand_over, without_other_holders
from streamcopy.torch._storages import (
    Storage,
    add_other_tensors,
    data_over,
    dtype_of,
    nbytes_of,
    parts_of,
    set_all_data,
    storages_of,
)
from streamcopy.torch._values import Values
from streamcopy.torch._watching import (
    class_at_rest,
    class_in_slot,
    is_away,
    mark_of,
    unwatch,
    watch,
    watch_wrappers,
)

# Below this, the launches take longer than the link saves.
_LEAST_COMPRESSED_BYTES = 4 << 20
_AFTER_ITS_LAYER = (
    "streamcopy has moved on from the offloaded weight that this is a view of, and could not find "
    "the view; clone it inside the layer, or leave that layer out of offload's layers"
)


class Weights:
    """What it knows of the tensors is checked before each use, and found out anew if need be.

    A storage that other code can reach, by a view or by its address, is used *in place* on the
    host. Call its methods `plainly`, with the lock.
    """

    def __init__(self, places: list[Place], owner: Any, most_rows_in_place: float) -> None:
        self._places, self.owner, self.most_rows_in_place = places, owner, most_rows_in_place
        self.stash_place = "host"
        self._compress: bool | str = False
        self._has_run = False
        self.run_in_slot: Callable[[Callable[[], Any]], Any] | None = None
        """Makes a call as if it were the layer's forward."""
        self.values: Values | None = None
        self.is_complete = False
        """Whether it has all of the tensors. A lazy one comes later, and so does a new one."""
        self.tensors: list[Any] = []
        self._watched: list[Any] = []
        """Those, and the tensors that wrap them."""
        self._numbers: list[int] = []
        """That of each one's storage."""
        self.forget()

    def forget(self) -> None:
        """Drops all that refers to a storage."""
        self.filled: Any = None
        """The slot that it has been uploaded into."""
        self.slot_bytes: Any = None
        self.runs: list[Any] = []
        self.checked: list[tuple[Any, Any, Any]] = []
        """Ranges of the slot, with their checksums and their places on the host."""
        self._in_slot: list[Any] = []
        self._slot_storages: list[Any] = []
        self._slot_numbers: dict[int | None, int] = {}
        self.in_place: set[int] = set()
        self._slot_memory: Any = None
        self._at_rest: list[Any] = []
        self._guarded: list[Any] = []
        self.data: list[Any] | None = None
        """The one of those three lists that the tensors were given last, if it is known."""

    def _own(self) -> list[Any]:
        """Its tensors, and all that they wrap."""
        found = (dict(own_tensors(module)).get(name) for module, name in self._places)
        return [*{id(e): e for e in parts_of(e for e in found if e is not None)}.values()]

    def is_as_we_left_it(self) -> bool:
        return (
            self.data is not None
            and all(map(Tensor.is_set_to, self.tensors, self.data))
            and [*map(dtype_of, self.tensors)] == self._dtypes
        )

    def can_be_guarded(self, is_backward: bool) -> bool:
        """Autograd reads a tensor that it holds without Python, which a guard would refuse."""
        is_free = not is_backward or all(map(is_held_by_python_alone, self.tensors))
        return is_free and self.is_as_we_left_it()

    @plainly
    def need_gradients(self) -> bool:
        own = self._watched if self.is_complete and self.is_as_we_left_it() else self._own()
        return any(each.requires_grad and each.device == self.owner.device for each in own)

    def number_of(self, tensor: Any) -> int | None:
        """That of the storage that it lies in, in the slot or at rest."""
        at_rest = self.values.number_of(tensor) if self.values else None
        return self._slot_numbers.get(storage_id(tensor), at_rest)

    @property
    def slot_nbytes(self) -> int:
        values = self.values
        return (
            values.nbytes if values and (values.stash or self.most_rows_in_place < math.inf) else 0
        )

    def gpu_nbytes(self) -> int:
        staying = nbytes_of(each for each in self._own() if not is_away(each))
        return staying + (self.values.device_nbytes if self.values else 0)

    def runs_in_place(self, values: Values, rows: float) -> bool:
        """If any run does, so does the first: an address that the layer keeps then lasts."""
        return not values.stash and self.most_rows_in_place >= (rows if self._has_run else 0)

    def keep_on(self, place: str, compress: bool | str) -> None:
        """On the device it is always compressed."""
        self.stash_place, self._compress = place, compress
        if (values := self.values) and values.device_nbytes and self._compresses(values):
            values.move_stash(place)
        elif values:
            values.decompress()
        self.review(True)

    def _compresses(self, values: Values) -> bool:
        if self.stash_place == "device" or self._compress != "auto":
            return self.stash_place == "device" or bool(self._compress)
        return values.nbytes >= _LEAST_COMPRESSED_BYTES and self.most_rows_in_place < 0

    def review(self, searches: bool = False) -> None:
        """Finds out which tensors it has now, and takes new ones off the GPU."""
        self.forget()
        own = self._own()
        if self.values and not self.values.stash:
            for each in *self.tensors, *own:
                self.values.lend(each)
        ready = [each for each in own if not nn.parameter.is_lazy(each)]
        self.is_complete = self._take_from_the_gpu(ready, searches) and len(ready) == len(own)
        for each in self.tensors:
            if not is_away(each):
                unwatch(each)
        self.tensors, self._numbers = [], []
        for each in ready:
            if (values := self.values) and (number := values.number_of(each)) is not None:
                watch(each, values)
                self.tensors.append(each)
                self._numbers.append(number)
        if self.values and self.tensors:
            self._at_rest = self._data_over(self.values.at_rest)
        else:
            self.values = None
        self._watched = self.tensors + watch_wrappers(own)
        kinds = [own_class(type(each)) for each in self._watched]
        self._classes = [*map(class_at_rest, kinds)], [*map(class_in_slot, kinds)]
        self._dtypes, self.data = [*map(dtype_of, self.tensors)], self._at_rest

    def _take_from_the_gpu(self, own: list[Any], searches: bool) -> bool:
        """Returns whether none is left there. The others move too, unless they are in place."""
        old, device = self.values, self.owner.device
        if not (new := storages_of(e for e in own if e.device == device and not is_away(e))):
            return True
        if searches:
            synchronize(device)
            without_other_holders(new, "GPU")
        if not (free := [each for each in new if not each.has_other_holders]):
            return False
        is_all = len(free) == len(new)
        if old:
            for each in own:
                old.lend(each)
            kept = [each for each in storages_of(own, old.host) if each.tensors]
            if old.addresses_out or any(each.has_other_holders for each in kept):
                return False
            free += kept
        synchronize(device)
        _core.reclaim_pinned()
        self._take(free, {*map(id, own)})
        return is_all

    def _take(self, storages: list[Storage], own: set[int]) -> None:
        values = Values(storages, self.owner.lock)
        has_views = any(each.tensors.keys() - own for each in storages)
        compress = self._compresses(values) and not has_views
        values.take(storages, self.stash_place if compress else None, True).wait()
        values.layer = weakref.ref(self)
        parts = -(-values.nbytes // _core.checked_part_bytes) + len(storages)
        self._sums, self.has_sums = device_bytes(8 * parts, values.device), False
        self.values = values
        hand_over(storages, values)

    def _data_over(self, storages: list[Any], in_place: Any = ()) -> list[Any]:
        return [
            self._at_rest[i] if number in in_place else data_over(storages[number], tensor)
            for i, (tensor, number) in enumerate(zip(self.tensors, self._numbers, strict=True))
        ]

    def prepare_for(self, values: Values, memory: Any) -> None:
        """Before an upload into that slot's memory, while the tensors are at rest."""
        in_place = set(values.addresses_out)
        if not values.stash:
            holders = other_holders(*values.host)
            for each in self._numbers:
                holders[each] -= 2  # The tensor, and its data at rest.
            in_place.update(i for i, each in enumerate(holders) if each)
        if memory is self._slot_memory and in_place == self.in_place:
            return
        self._slot_memory, self._guarded, self.in_place = None, [], in_place
        self.slot_bytes = memory[: values.nbytes]
        self.runs, self._slot_storages = values.runs_in(memory), values.storages_in(memory)
        self._slot_numbers = {storage_id(each): i for i, each in enumerate(self._slot_storages)}
        self._in_slot = self._data_over(self._slot_storages, in_place)
        self._holders = [0] * len(values.ranges)
        for each in self._numbers:
            self._holders[each] += 0 if each in in_place else 2  # The tensor, and its data.
        # A changed part is saved whole, so none may reach into a storage that is used in place.
        starts = [each.start for each in values.ranges] if in_place else [0]
        self.checked = []
        for i, part in enumerate(map(slice, starts, [*starts[1:], values.nbytes])):
            sums = self._sums[8 * (part.start // _core.checked_part_bytes + i) :]
            self.checked.append((memory[part], sums, None if values.stash else values.pinned[part]))
        self._slot_memory = memory

    def _point_at(self, data: list[Any], in_slot: bool = False) -> None:
        self.data = data
        set_all_data(self.tensors, data)
        self._set_classes(in_slot)

    def _set_classes(self, in_slot: bool) -> None:
        deque(map(setattr, self._watched, repeat("__class__"), self._classes[in_slot]), 0)

    def guard(self, values: Values) -> None:
        """Nobody can then write the pinned memory unseen."""
        if not self._guarded:
            values.make_guards()
            self._guarded = self._data_over(values.guards, self.in_place)
        self._point_at(self._guarded)

    def end_guard(self) -> None:
        if self.data is self._guarded:
            self.filled = None
            if self.is_as_we_left_it():
                self._point_at(self._at_rest)
            else:
                self.review()

    def enter(self, in_slot: bool) -> None:
        self._has_run = True
        if in_slot:
            self._point_at(self._in_slot, True)
        else:
            self._set_classes(True)

    def leave_in_place(self) -> None:
        self._set_classes(False)

    def was_used_plainly(self) -> bool:
        """Whether the layer has left its tensors as they were, and kept no view of them."""
        if self.data is not self._in_slot or not self.is_as_we_left_it():
            return False
        return other_holders(*self._slot_storages) == self._holders

    def leave_slot(self) -> None:
        self._point_at(self._at_rest)

    def leave_slot_with_views(self, values: Values, will_recur: bool | None) -> None:
        """Every tensor that lies in the slot moves to the same place in its storage at rest.

        With None, only its own do, and the others raise from now on.
        """
        self.data, self._in_slot = None, []
        storages = storages_of(self.tensors, self._slot_storages)
        shared = {i: each for i, each in enumerate(storages) if each.has_other_holders}
        if shared and will_recur is not None:
            values.decompress()
            values.addresses_out.update(shared if will_recur else ())
            add_other_tensors(shared.values())
        for storage, memory in zip(storages, values.at_rest, strict=True):
            storage.point_at(memory)
            storage.tensors.clear()
            if storage.has_other_holders:
                forbid_access(storage.bytes, _AFTER_ITS_LAYER)
        self._set_classes(False)
        self._slot_memory = self.filled = None

    def release(self) -> None:
        """Brings the tensors back to the GPU, for good."""
        self.forget()
        tensors = self._own() + self.tensors
        bring_back(tensors, {each for each in (self.values, *map(mark_of, tensors)) if each})
        self.values, self.tensors, self._watched, self._places = None, [], [], []
        self._sums = self.run_in_slot = None
