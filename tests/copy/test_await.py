import asyncio
import weakref

import pytest

import streamcopy as sc
from streamcopy.testing import stall
from support.basics import (
    device_filled,
    eventually,
    let_releases_run,
    pinned_filled,
    release_thread_blocked,
    run_script,
)


def test_the_loop_runs_and_does_not_poll(stream):
    async def main():
        loop = asyncio.get_running_loop()
        with stall(stream):
            task = asyncio.ensure_future(sc.copy(host, device, stream))
            for _ in range(4):  # On a slow machine, one sleep may be a single turn of the loop.
                await asyncio.sleep(0.005)
            assert (task.done(), loop._scheduled, list(loop._ready)) == (False, [], [])
        await asyncio.wait_for(task, 20)
        await sc.copy(bytearray(64), device)

    host, device = pinned_filled(64, 0), device_filled(64, 7, stream)
    asyncio.run(main())
    assert host.tolist() == [7] * 64


def test_cancelling_releases_nothing_early(stream):
    async def main(transfer):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(transfer, 0.01)

    source = pinned_filled(64, 7)
    watch = weakref.ref(source)
    with stall(stream):
        asyncio.run(main(sc.copy(sc.device_empty(64), source, stream)))
        del source
        let_releases_run()
        assert watch() is not None
    eventually(lambda: watch() is None)


def test_a_blocked_finalizer_does_not_hold_it_up(stream, other):
    async def main():
        with stall(stream):
            task = asyncio.ensure_future(sc.keep_alive(stream))
            await asyncio.sleep(0)
            assert not task.done()
        await asyncio.wait_for(task, 20)

    with release_thread_blocked(other):
        asyncio.run(main())


def test_it_completes_in_an_exit_handler():
    code = """
        import asyncio, atexit
        async def main():
            with stall(stream):
                task = asyncio.ensure_future(sc.copy(host, device, stream))
                await asyncio.sleep(0)
            await asyncio.wait_for(task, 20)
            print(host[0])
        atexit.register(lambda: asyncio.run(main()))
        stream, host, device = sc.Stream(), pinned_filled(1, 0), device_filled(1, 7)
    """
    assert run_script(code) == "7"


def test_300_000_tasks_await_one_transfer():
    code = """
        import asyncio, gc
        gc.disable()
        async def wait(transfer):
            await transfer
        async def main(stream):
            with stall(stream, timeout=200):
                transfer = sc.keep_alive(stream)
                tasks = [asyncio.create_task(wait(transfer)) for _ in range(300_000)]
                await asyncio.sleep(0)
            print(len(await asyncio.gather(*tasks)))
        asyncio.run(main(sc.Stream()))
    """
    assert run_script(code) == "300000"
