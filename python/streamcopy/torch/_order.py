"""Foreseeing which layers run next."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Order(Generic[T]):
    """It goes by what followed the last two layers. None is the end of a pass."""

    def __init__(self, layers: Sequence[T]) -> None:
        self._count = len(layers)
        self._next: dict[object, T | None] = dict(itertools.pairwise([None, *layers, None]))
        self._last_two: tuple[T | None, T | None] = None, None

    def note(self, running: T | None) -> None:
        if (last := self._last_two[1]) is not running:
            self._next[self._last_two] = self._next[last] = running
            self._last_two = last, running

    def coming(self) -> Iterator[T | None]:
        pair = self._last_two
        for _ in range(self._count + 1):
            pair = pair[1], self._next.get(pair, self._next[pair[1]])
            yield pair[1]
