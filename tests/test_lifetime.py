"""Promises 1 and 2: nothing dies early, and nothing lingers."""

import mmap
import statistics
import time
import weakref

import pytest

import streamcopy as sc
from streamcopy.testing import stall
from support import driver
from support.basics import (
    MIB,
    Token,
    device_filled,
    drain,
    eventually,
    let_releases_run,
    pinned_filled,
    values_in,
)
from support.memory import Foreign


def test_upload_survives_a_dropped_source(any_stream):
    with stall(any_stream):
        device = sc.to_device(pinned_filled(64, value=7), any_stream)
        let_releases_run()
        reusers = [pinned_filled(64, value=9) for _ in range(8)]
    assert values_in(device, any_stream) == {7}
    assert {each[0] for each in reusers} == {9}


def test_a_dropped_destination_is_not_reused_under_the_copy(stream, other):
    source = pinned_filled(64, value=7)
    with stall(stream):
        sc.copy(sc.device_empty(64, stream=stream), source, stream)
        let_releases_run()
        reusers = [device_filled(64, 9, other) for _ in range(8)]
    drain(stream)
    assert [values_in(each) for each in reusers] == [{9}] * 8


CALLS = {
    "copy": sc.copy,
    "copy_batch": lambda dst, src, stream: sc.copy_batch([dst], [src], stream),
    "copy_rows": sc.copy_rows,
    "keep_alive": lambda dst, src, stream: sc.keep_alive(stream, dst, src),
    "copy_pointers": lambda dst, src, stream: sc.copy_pointers(
        [dst.ptr], [src.ctypes.data], [64], stream, keep=(dst, src)
    ),
}


@pytest.mark.parametrize("keep_transfer", [False, True])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_both_operands_are_held_and_then_let_go(call, keep_transfer, stream):
    dst, src = sc.device_empty(64, stream=stream), pinned_filled(64, value=7)
    watches = [weakref.ref(dst), weakref.ref(src)]
    with stall(stream):
        kept = [call(dst, src, stream)][:keep_transfer]
        del dst, src
        let_releases_run()
        assert all(watch() is not None for watch in watches)
        assert sc.stats().pending >= 1
    eventually(lambda: all(watch() is None for watch in watches))
    assert all(transfer.done() for transfer in kept)


def test_a_busy_loop_lets_go_of_nothing_that_is_pending(stream):
    with stall(stream):
        devices = [sc.to_device(pinned_filled(64, value), stream) for value in range(200)]
        reusers = [pinned_filled(64, 255) for _ in range(200)]
    assert [values_in(each) for each in devices] == [{value} for value in range(200)]
    assert {each[0] for each in reusers} == {255}


def test_release_needs_no_further_call_and_takes_under_100_ms(stream):
    delays = []
    for _ in range(9):  # The median, since a busy machine can delay any one thread.
        token = Token()
        watch = weakref.ref(token)
        with stall(stream):
            sc.keep_alive(stream, token)
            del token
            time.sleep(0.03)  # Long enough for the poller to slow down.
        start = time.monotonic()
        while watch() is not None and time.monotonic() < start + 5:
            time.sleep(0.001)
        delays.append(time.monotonic() - start)
    assert statistics.median(delays) < 0.1


@pytest.mark.parametrize("call", [sc.to_device, lambda data, stream: sc.keep_alive(stream, data)])
def test_a_buffer_export_is_held_until_the_stream_has_passed(call, stream):
    data = bytearray(64)
    with stall(stream):
        call(data, stream)
        let_releases_run()
        with pytest.raises(BufferError):
            data.clear()
    stream.synchronize()
    data.clear()


def test_an_mmap_can_be_closed_right_after_a_wait_or_a_download(stream):
    device = device_filled(4096, 7, stream)
    for _ in range(50):
        with mmap.mmap(-1, 4096) as memory:
            sc.copy(memory, device, stream)
        with mmap.mmap(-1, 4096) as memory:
            sc.copy(device, memory, stream).wait()
    assert values_in(device) == {0}


def test_releasing_a_memoryview_does_not_end_our_export(stream):
    data = bytearray(64)
    with stall(stream):
        with memoryview(data) as view:
            sc.to_device(view, stream)
        with pytest.raises(BufferError):
            data.clear()


@pytest.mark.parametrize("nbytes", [64, MIB])
def test_an_array_outlives_its_stream(nbytes):
    stream = sc.Stream()
    device = sc.to_device(pinned_filled(nbytes, value=7), stream)
    del stream
    assert values_in(device) == {7}


@pytest.mark.parametrize("nbytes", [64, MIB])
def test_an_array_outlives_a_bare_handle(nbytes):
    handle = driver.create_stream()
    device = sc.to_device(pinned_filled(nbytes, value=7), handle)
    driver.destroy_stream(handle)
    interface = device.__cuda_array_interface__
    assert values_in(Foreign(device.ptr, (nbytes,), stream=interface["stream"])) == {7}
    assert values_in(device) == {7}


@pytest.mark.parametrize("through_dlpack", [False, True])
def test_shared_memory_is_kept_for_foreign_work(through_dlpack, stream, other):
    source, device = pinned_filled(64, value=7), sc.device_empty(64, stream=stream)
    if through_dlpack:  # With no argument, it names the legacy stream.
        device.__dlpack__()
        stream = 0
    with stall(stream):
        sc.memcpy_async(device.ptr, source.ctypes.data, 64, stream)
        del device
        let_releases_run()
        reusers = [device_filled(64, 9, other) for _ in range(8)]
    drain(stream)
    assert [values_in(each) for each in reusers] == [{9}] * 8


def test_device_memory_comes_back(stream, settled):
    before = sc.stats().device_in_use
    arrays = [sc.device_empty(nbytes, stream=stream) for nbytes in (256, MIB)]
    assert arrays[1].ptr != 0
    assert sc.stats().device_in_use > before
    del arrays
    eventually(lambda: sc.stats().device_in_use <= before)
