import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import stall
from support import driver
from support.basics import (
    Token,
    drain,
    eventually,
    let_releases_run,
    on_thread,
    pageable_filled,
    pinned_filled,
    random_bytes,
    release_thread_blocked,
    values_in,
)


@pytest.mark.parametrize("kind", ["shared", "own", "per-thread", "legacy"])
def test_sixteen_threads_each_get_their_own_bytes(kind, stream):
    def work(rank):
        mine = {"shared": stream, "own": sc.Stream(), "per-thread": 2, "legacy": 0}[kind]
        for turn in range(30):
            data = random_bytes([100, 70_000, 600_000][turn % 3], seed=rank * 100 + turn)
            source = sc.pinned_empty(len(data)) if turn % 2 else np.empty_like(data)
            source[:] = data
            device = sc.to_device(source, mine)
            del source
            assert np.array_equal(sc.to_host(sc.to_device(device, mine), mine), data)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))


def test_threads_in_tight_loops_all_get_their_turns():
    source, counts, streams = pageable_filled(64, 7), [0] * 6, [sc.Stream() for _ in range(6)]
    deadline = time.monotonic() + 60

    def work(rank):  # No thread stops before all have had their share.
        while True:
            device = sc.to_device(source, streams[rank])
            counts[rank] += 1
            if min(counts) >= 1000 or time.monotonic() > deadline:
                return values_in(device)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [{7}] * 6
    assert min(counts) >= 1000


@pytest.mark.parametrize("handle", [None, 0, 2])
def test_a_thread_that_never_touched_cuda_can_copy(handle):
    assert on_thread(lambda: values_in(sc.to_device(pageable_filled(64, 7), handle))) == {7}


def test_a_thread_may_exit_with_copies_pending(stream):
    with stall(stream):
        device = on_thread(lambda: sc.to_device(pinned_filled(64, 7), stream))
        let_releases_run()
        reuser = pinned_filled(64, 9)
    assert (values_in(device), reuser[0]) == ({7}, 9)


def test_a_thread_that_exits_behind_its_per_thread_stream_blocks_nobody():
    held, devices = stall(2, timeout=5), []

    def upload():
        held.__enter__()
        devices.append(sc.to_device(pinned_filled(64, 7), 2))

    thread = threading.Thread(target=upload)
    thread.start()
    eventually(lambda: devices)
    time.sleep(0.03)  # For the thread to reach its end.
    stream = sc.Stream()
    held.__exit__(None, None, None)
    thread.join()
    assert values_in(devices[0], stream) == {7}


def test_per_thread_streams_are_told_apart():
    token = Token()
    watch = weakref.ref(token)
    with stall(2):
        sc.keep_alive(2, token)
        del token
        on_thread(drain, 2)
        let_releases_run()
        assert watch() is not None


def test_a_reused_handle_is_not_taken_for_the_destroyed_stream():
    source = pinned_filled(64, 7)
    watch, first = weakref.ref(source), driver.create_stream()
    with stall(first):
        device = sc.to_device(source, first)
        del source
        driver.destroy_stream(first)
        second = driver.create_stream()
        drain(second)
        let_releases_run()
        assert watch() is not None
    assert values_in(device, second) == {7}
    driver.destroy_stream(second)


def test_another_library_may_wait_for_the_stream_while_holding_the_gil(stream):
    for value in range(50):
        device = sc.to_device(pinned_filled(64, value), stream)
        driver.synchronize_holding_the_gil(stream.handle)
    assert values_in(device) == {49}


def test_a_finalizer_may_call_streamcopy(stream):
    seen = []

    class Copier:
        def __del__(self):
            sc.keep_alive(stream, Token()).wait()
            seen.append(values_in(sc.to_device(pageable_filled(300_000, 7), stream)))

    for _ in range(20):
        sc.keep_alive(stream, Copier())
    eventually(lambda: len(seen) == 20)
    assert seen == [{7}] * 20


def test_a_blocked_finalizer_holds_up_no_staging_memory(stream):
    sc.configure(staging_budget="4MiB")
    with release_thread_blocked(stream):
        assert values_in(sc.to_device(pageable_filled(20 << 20, 7), stream)) == {7}
        eventually(lambda: sc.stats().staging_in_use == 0)


def test_arrays_are_freed_without_the_release_thread(stream, settled):
    source, before = bytes(256), sc.stats().device_in_use
    with release_thread_blocked(stream):
        for _ in range(100):
            sc.to_device(source, stream)
        eventually(lambda: sc.stats().device_in_use <= before)


def test_later_calls_leave_finalizers_to_the_release_thread(stream):
    threads = []

    def watch(thing):
        weakref.finalize(thing, lambda: threads.append(threading.current_thread().name))
        return thing

    with release_thread_blocked(stream):
        with stall(stream):
            sc.keep_alive(stream, watch(Token()))
        for _ in range(40):
            drain(stream)
    eventually(lambda: threads)
    assert threads == ["streamcopy-release"]


def test_a_stalled_stream_delays_only_its_own_releases(stream, other):
    tokens = [Token(), Token()]
    held_up, free = map(weakref.ref, tokens)
    with stall(stream):
        sc.keep_alive(stream, tokens.pop(0))
        sc.keep_alive(other, tokens.pop(0))
        eventually(lambda: free() is None)
        assert held_up() is not None
