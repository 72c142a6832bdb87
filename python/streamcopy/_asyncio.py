"""`await transfer`. The core wakes the loop through a descriptor, so the loop can sleep."""

import asyncio
import itertools
from weakref import WeakValueDictionary

from streamcopy._core import Completions, Transfer


class _Waiters:
    """The tasks of one loop that await transfers."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._completions = Completions()
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._tokens = itertools.count()

    async def wait(self, transfer: Transfer) -> None:
        if not self._futures:
            self._loop.add_reader(self._completions.fileno(), self._wake)
        token = next(self._tokens)
        self._futures[token] = self._loop.create_future()
        try:
            self._completions.watch(transfer, token)
            await self._futures[token]
        finally:
            del self._futures[token]
            if not self._futures:
                self._loop.remove_reader(self._completions.fileno())

    def _wake(self) -> None:
        for token in self._completions.take():
            future = self._futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_by_loop: WeakValueDictionary[int, _Waiters] = WeakValueDictionary()


async def completion(transfer: Transfer) -> None:
    for _ in range(4):  # A small copy ends sooner than a sleeping thread could wake.
        if transfer.done():
            break
        await asyncio.sleep(0)
    else:
        loop = asyncio.get_running_loop()
        waiters = _by_loop.get(id(loop)) or _by_loop.setdefault(id(loop), _Waiters(loop))
        await waiters.wait(transfer)
    transfer.wait()  # It is done; this reports its error.
