"""`await transfer`. The release thread wakes the loop, so the loop never polls."""

import asyncio
from contextlib import suppress

from streamcopy._core import Transfer


class _Alarm:
    """Held like an operand: it rings when the transfer lets it go."""

    def __init__(self, released: asyncio.Event) -> None:
        self._loop = asyncio.get_running_loop()
        self._released = released

    def __del__(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._released.set)


async def completion(transfer: Transfer) -> None:
    if not transfer.done():
        released = asyncio.Event()
        transfer._hold(_Alarm(released))
        await released.wait()
    transfer.wait()  # It is done; this reports its error.
