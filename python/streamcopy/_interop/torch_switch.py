"""What turns one of our changes to PyTorch on and off, for the whole process."""

import threading
from collections.abc import Callable
from contextlib import ExitStack


class Switch:
    """It is on while it is switched on, or any of its blocks is open."""

    def __init__(self, turn: Callable[[bool], None]) -> None:
        self._turn, self._lock = turn, threading.RLock()
        self._switched_on, self._blocks = False, 0

    def change(self, switched_on: bool | None = None, blocks: int = 0) -> None:
        with self._lock:
            switched_on = self._switched_on if switched_on is None else switched_on
            self._turn(switched_on or self._blocks + blocks > 0)
            self._switched_on = switched_on
            self._blocks += blocks

    def block(self) -> ExitStack:
        """It is open from now until it is closed, whether or not it is kept."""
        self.change(blocks=1)
        block = ExitStack()
        block.callback(self.change, blocks=-1)
        return block
