"""Which layers have to leave the GPU, or to shrink, for a model to fit into some device memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from streamcopy import _core

Place = Literal["device", "host"]

_MIB = 1 << 20
_PADDING_BYTES = 16 << 10  # Between a layer's dtypes, and at the end of its checksums.
_CHUNK_BYTES, _CHUNKS = 32 * _MIB, 3  # What a compressed stash is uploaded through.
_USUAL_SHARE = 0.71  # What is left of compressed bfloat16.


@dataclass(eq=False)
class Layer:
    nbytes: int
    is_table: bool
    """Whether it is read in place from the host, and needs no slot."""
    can_shrink: bool
    depth: int = 1
    """The slots that it needs, with those of the layers around it."""
    place: Place | None = None
    """None while it is as it was."""
    gpu_nbytes: int = 0
    """What it has left there."""


def count_slots(leaving: list[Layer], ahead: int) -> int:
    """Only an upload from the host is started ahead."""
    in_slots = [each for each in leaving if not each.is_table]
    count = ahead + 1 if any(each.place != "device" for each in in_slots) else 1
    return max([min(count, len(in_slots)), *(each.depth for each in in_slots)])


def _spread(layers: list[Layer]) -> list[Layer]:
    """Any number of the first ones lie evenly among all."""
    bits = len(layers).bit_length()
    points = (int(f"{i:0{bits}b}"[::-1], 2) for i in range(1 << bits))
    return [*dict.fromkeys(layers[each * len(layers) >> bits] for each in points if layers)]


class Budget:
    def __init__(self, nbytes: int, other_nbytes: int, layers: list[Layer], ahead: int) -> None:
        self._nbytes, self._other_nbytes = nbytes, other_nbytes
        self._layers, self._ahead = layers, ahead
        sizes = (each.nbytes for each in layers if each.can_shrink)
        chunk_bytes = min(max(sizes, default=0), _CHUNK_BYTES)
        self._scratch_bytes = _CHUNKS * (chunk_bytes + -chunk_bytes % (2 * _MIB))
        self.compresses_on_host = nbytes >= self._all_on_host() + self._scratch_bytes
        """Whether it has room to decode an upload."""

    def _for_slots(self, leaving: list[Layer]) -> int:
        largest = max((each.nbytes for each in leaving if not each.is_table), default=0)
        sums = (8 * each.nbytes // _core.checked_part_bytes + 1024 for each in leaving)
        return count_slots(leaving, self._ahead) * (largest + _PADDING_BYTES) + sum(sums)

    def _all_on_host(self) -> int:
        return self._other_nbytes + self._for_slots(self._layers)

    def least(self) -> int:
        """The smallest that would do, before any layer has moved."""
        return min(self._needed(), self._all_on_host())

    def _needed(self, counts_the_rest: bool = True) -> int:
        leaving = [each for each in self._layers if each.place]
        nbytes = self._other_nbytes + self._for_slots(leaving)
        if self.compresses_on_host and any(e.place == "host" and e.can_shrink for e in leaving):
            nbytes += self._scratch_bytes
        return nbytes + sum(
            each.gpu_nbytes if each.place else each.nbytes * counts_the_rest
            for each in self._layers
        )

    def spend(self, move: Callable[[Layer, Place], None]) -> None:
        """Moves no more than it must. `move` notes where the layer has gone, and what is left.

        Layers that have not moved count only at the end, as they may still be on the host.
        """
        tables = [each for each in self._layers if each.is_table]
        shrinking = _spread([e for e in self._layers if e.can_shrink and not e.is_table])
        others = _spread([each for each in self._layers if not (each.can_shrink or each.is_table)])

        def make_room(
            candidates: list[Layer], counts_the_rest: bool, less_bytes: float = 0
        ) -> None:
            for each in candidates:
                if (
                    each.place != "host"
                    and self._needed(counts_the_rest) - less_bytes > self._nbytes
                ):
                    move(each, "host")

        sizes = [each.nbytes for each in shrinking]
        make_room(tables, True, max(sum(sizes) * (1 - _USUAL_SHARE) - max(sizes, default=0), 0))
        for each in shrinking:
            if self._needed() > self._nbytes:
                move(each, "device")
                make_room([each for each in shrinking if each.place], False)
        make_room(tables + others + shrinking, True)
