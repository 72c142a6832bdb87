"""Driver failures, exhausted memory and sticky errors, which only the simulator can stage."""

import weakref
from contextlib import nullcontext

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import capture
from support import simulator
from support.basics import (
    MIB,
    drain,
    eventually,
    on_thread,
    pageable_filled,
    pinned_filled,
    run_script,
)
from support.memory import DLPackOnly, Foreign

pytestmark = pytest.mark.simulator
N = 600_000


def into(target, copy):
    copy(target)
    return target


def pieces(array):
    return [array[i : i + N // 8] for i in range(0, N, N // 8)]


def scatter(device, source, stream):
    offsets = np.arange(0, N, N // 8)
    sc.copy_pointers(
        device.ptr + offsets,
        source.ctypes.data + offsets[::-1],
        N // 8,
        stream,
        keep=(device, source),
    )
    return device


def bare(device, stream):
    sc.memcpy_async(device.ptr, device.ptr + 64, 64, stream)
    return device


def rows_of(device):
    return Foreign(device.ptr, (8, N // 8), owner=device)


def add_sevens(source, stream, **options):
    table = sc.pinned_empty((2, 4), "i4")
    table[:] = 0
    target = table if options else sc.to_device(table, stream)
    index = sc.to_device(np.array([1, 0]), stream)
    sc.add_rows(
        target,
        source.view("i4").reshape(-1, 4),
        stream,
        dst_index=index,
        src_index=[0, 1],
        **options,
    )
    return Foreign(target.ptr, (32,), owner=target) if not options else table.view("u1")


def registered_upload(source, stream):
    with sc.register(source):
        return sc.to_device(source, stream)


def write_sevens(words, stream):
    ops = [sc.WriteValue(words, 0x07070707)] * 300 + [sc.WaitValue(words, 1)]
    sc.batch_mem_op(ops, stream)
    return words.view("u1")


# Each returns memory that should end up full of sevens. Arguments: a pinned source, a device source
# from another stream, and the stream.
CALLS = {
    "upload pinned": lambda p, d, s: sc.to_device(p, s),
    "upload inline": lambda p, d, s: sc.to_device(p[:64], s, read="now"),
    "upload staged": lambda p, d, s: sc.to_device(p.copy(), s),
    "upload in order": lambda p, d, s: sc.to_device(p.copy(), s, read="stream"),
    "device to device": lambda p, d, s: sc.to_device(d, s),
    "from an interface": lambda p, d, s: sc.to_device(Foreign.over(d, stream=1), s),
    "from dlpack": lambda p, d, s: sc.to_device(DLPackOnly(d), s),
    "download": lambda p, d, s: sc.to_host(d, s),
    "download pinned": lambda p, d, s: into(sc.pinned_empty(N), lambda to: sc.copy(to, d, s)),
    "host to host": lambda p, d, s: sc.to_host(p, s),
    "strided": lambda p, d, s: sc.to_device(p.reshape(-1, 100)[:, :50], s),
    "to_device_batch": lambda p, d, s: sc.to_device_batch([p, *pieces(p.copy())], s)[-1],
    "copy_batch": lambda p, d, s: into(
        np.zeros(N, "u1"), lambda to: sc.copy_batch(pieces(to), pieces(p), s)
    ),
    "copy_pointers": lambda p, d, s: scatter(sc.device_empty(N, stream=s), p, s),
    "copy_rows": lambda p, d, s: into(
        sc.pinned_empty((8, N // 8)),
        lambda to: sc.copy_rows(to, rows_of(d), s, src_index=sc.to_device(np.arange(8), s)),
    ),
    "layers": lambda p, d, s: into(
        sc.pinned_empty((1, 8, N // 8)),
        lambda to: sc.copy_rows(
            to, [rows_of(d)], s, dst_index=sc.to_device(np.arange(8), s), axis=1
        ),
    ),
    "prepare": lambda p, d, s: into(
        sc.pinned_empty(N),
        lambda to: sc.prepare(list(to.reshape(40, -1)[::-1]), list(p.reshape(40, -1))).run(s),
    ),
    "prepare_rows": lambda p, d, s: into(
        sc.pinned_empty((8, N // 8)),
        lambda to: sc.prepare_rows(to, rows_of(d)).run(s, src_index=[7, 6, 5, 4, 3, 2, 1, 0]),
    ),
    "to_device_tree": lambda p, d, s: sc.to_device_tree([p, p[:64].copy()], s)[0],
    "copy_tree with a cast": lambda p, d, s: into(
        sc.pinned_empty(64, "f4"),
        lambda to: sc.copy_tree([to[:32], to[32:]], [p[:32], p[:32].copy()], s, cast=True),
    ),
    "to_host_async with out": lambda p, d, s: sc.to_host_async(d, s, out=sc.pinned_like(d)).result(
        60
    ),
    "to_device_async": lambda p, d, s: sc.to_device_async([p, p[:64].copy()]).result()[0],
    "to_host_async": lambda p, d, s: sc.to_host_async(d, s).result(60),
    "stash": lambda p, d, s: sc.stash([p[:64], d], s).restore().result()[1],
    "stash, compressed": lambda p, d, s: (
        sc.stash(p[:66_000].view("f4"), s, compress=True)
        .restore(out=sc.pinned_empty(16_500, "f4"))
        .result()
        .view("u1")
    ),
    "register": lambda p, d, s: registered_upload(p.copy(), s),
    "add_rows": lambda p, d, s: add_sevens(p[:64].copy(), s),
    "add_rows grouped": lambda p, d, s: add_sevens(p, s, deterministic=True),
    "batch_mem_op": lambda p, d, s: write_sevens(sc.pinned_empty(1, "u4"), s),
    "memcpy_async": lambda p, d, s: bare(d, s),
    "the rest": lambda p, d, s: [
        p,
        sc.keep_alive(s, p).wait(),
        sc.explain(d, p, s),
        sc.Stream().synchronize(),
        sc.warm_up(),
        sc.trim(),
    ][0],
}
NOT_CAPTURABLE = {"download", "host to host", "register", "to_host_async", "the rest"}
NOT_CAPTURABLE |= {"to_host_async with out", "to_device_async", "stash", "stash, compressed"}
SWEEPS = [(name, count, False) for name in CALLS for count in (1, 3)]
SWEEPS.remove(("stash, compressed", 3, False))  # It takes a minute.
SWEEPS += [(name, 1, True) for name in CALLS if name not in NOT_CAPTURABLE]


def attempt(call, stream, other, skip, count, capturing):
    """Returns whether the fault was reached."""
    pinned = pinned_filled(N, 7)
    device = sc.to_device(pinned, other)
    drain(other)
    watch, result = weakref.ref(pinned), None
    with capture(stream, "relaxed") if capturing else nullcontext() as graph:
        me = simulator.knob("this_thread")
        with simulator.knobs(fail_thread=me, fail_after=skip, fail_count=count):
            try:
                result = call(pinned, device, stream)
            except sc.CudaError as error:
                result = error.with_traceback(None)
            reached = simulator.knob("fail_count") < count
    del pinned, device
    if graph:
        graph.launch(stream)
        graph.close()
    if isinstance(result, sc.CudaError):
        assert (result.code, result.call[:2]) == (999, "cu")
    else:
        arrived = sc.to_host(result, stream)
        assert arrived.min() == arrived.max() == 7
    del result
    eventually(lambda: watch() is None)
    return reached


@pytest.mark.parametrize(("name", "count", "capturing"), SWEEPS)
def test_any_driver_call_may_fail(name, count, capturing, stream, other):
    before = sc.stats().device_in_use

    def sweep():
        skip = 0
        while attempt(CALLS[name], stream, other, skip, count, capturing):
            skip += 1
        return skip

    # On a thread of its own: with three failures in a row, its capture mode may not be restored.
    assert on_thread(sweep) > 0
    eventually(lambda: sc.stats().device_in_use <= before)


def test_failures_on_the_background_threads_release_nothing_early(stream):
    source = pinned_filled(64, 7)
    watch = weakref.ref(source)
    with sc.testing.stall(stream):
        sc.to_device(source, stream)
        del source
        for skip in range(4):
            with simulator.knobs(fail_after=skip, fail_count=5):
                eventually(lambda: simulator.knob("fail_count") == 0)
        assert watch() is not None
    eventually(lambda: watch() is None)


def test_first_use_may_fail_anywhere_and_then_succeed():
    code = """
        import ctypes, itertools, pathlib
        library = pathlib.Path(sc._core.__file__).parent / "lib" / "libstreamcopy_sim.so"
        control = ctypes.CDLL(library).streamcopy_sim_control
        for skip in itertools.count():
            control(b"fail_after", 1, ctypes.c_longlong(skip))
            control(b"fail_count", 1, ctypes.c_longlong(1))
            try:
                assert sc.warm_up() is None
                assert values_in(sc.to_device(pageable_filled(MIB, 7), sc.Stream())) == {7}
                if control(b"fail_count", 1, ctypes.c_longlong(0)):
                    break
            except sc.CudaError as error:
                assert error.code == 999
        print(skip > 20, simulator.knob("violations"))
    """
    assert run_script(code) == "True 0"


def test_rows_go_through_scratch_memory_even_if_their_table_cannot_be_pinned():
    run_script("""
        stream, values = sc.Stream(), random_bytes(4 * MIB).reshape(1024, -1)
        host, device = sc.pinned_empty(values.shape), sc.device_empty(values.shape, stream=stream)
        host[:], order = values, np.arange(1024)[::-1]
        simulator.knob("pinned_limit", 0)
        stream.synchronize()  # The kernel is loaded only on an idle stream.
        options = {"stream": stream, "src_index": order}
        assert "one range" in sc.explain_rows(device, host, **options).reason
        with simulator.logged() as log:
            sc.copy_rows(device, host, **options).wait(60)
            host[:] = 0
            sc.copy_rows(host, device, **options).wait(60)
        assert "cuLaunchKernel" in log.queued()  # Its table went through device memory.
        assert np.array_equal(sc.to_host(device), values[::-1])
        assert np.array_equal(host, values)
    """)


def test_without_pinned_memory_copies_are_slower_but_right():
    run_script("""
        simulator.knob("pinned_limit", 0)
        stream, source = sc.Stream(), random_bytes(9 * MIB)
        for part in (source[:64], source):
            device = sc.to_device(part, stream)
            expected = part.copy()
            part[:] += 1
            assert np.array_equal(sc.to_host(device), expected)
        rows = sc.to_device(source[:4096].reshape(64, 64), stream)
        back = np.zeros((64, 64), np.uint8)
        sc.copy_rows(back, rows, src_index=range(63, -1, -1))
        sc.copy_rows(rows, sc.to_device(back, stream), src_index=range(63, -1, -1))
        assert np.array_equal(sc.to_host(rows).ravel(), source[:4096])
        try:
            sc.pinned_empty(64)
        except MemoryError:
            assert sc.stats().staging_bytes == 0
        else:
            raise AssertionError
    """)


def test_full_device_memory_is_a_memory_error_until_some_is_dropped(stream, settled):
    eventually(sc.trim)
    with simulator.knobs(device_limit=simulator.knob("device_bytes") + 9 * MIB):
        first = sc.to_device(pageable_filled(8 * MIB, 1), stream)
        with pytest.raises(MemoryError, match="8388608 bytes of device memory"):
            sc.to_device(pageable_filled(8 * MIB, 2), stream)
        del first
        eventually(lambda: sc.stats().pending == 0)
        assert sc.to_host(sc.to_device(pageable_filled(8 * MIB, 3), stream)).min() == 3


@pytest.mark.parametrize("error", [226, 700, 721, 810])
def test_a_sticky_error_reaches_wait_and_frees_the_operands(error):
    code = f"""
        import asyncio
        stream, source, flag = sc.Stream(), pinned_filled(64, 7), pinned_filled(4, 0).view("u4")
        watch = weakref.ref(source)
        sc.batch_mem_op([sc.WaitValue(flag, 1)], stream)
        transfer = sc.copy(sc.device_empty(64, stream=stream), source, stream)
        del source
        simulator.knob("sticky_error", {error})
        eventually(lambda: watch() is None and sc.stats().pending == 0)
        async def awaiting():
            await transfer
        for call in (transfer.wait, lambda: asyncio.run(awaiting()), lambda: sc.to_device(b"a")):
            try:
                call()
            except sc.CudaError as error:
                print(error.code)
    """
    assert run_script(code).split() == [str(error)] * 3
