"""Promise 6: graphs work, and nobody's capture is lost."""

import weakref

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import capture
from support import driver
from support.basics import (
    MIB,
    Token,
    device_filled,
    drain,
    eventually,
    let_releases_run,
    pageable_filled,
    pinned_filled,
    run_script,
    values_in,
)
from support.memory import DLPackOnly, Foreign

MODES = ["global", "thread_local", "relaxed"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("nbytes", [64, 5 * MIB])
@pytest.mark.parametrize("make", [pinned_filled, pageable_filled])
@pytest.mark.parametrize(("read", "arrives"), [("auto", 99), ("stream", 99), ("now", 42)])
def test_a_captured_source_is_read_when_promised(read, arrives, make, nbytes, mode, stream):
    source = make(nbytes, 42)
    with capture(stream, mode) as graph:
        device = sc.to_device(source, stream, read=read)
        (batched,) = sc.to_device_batch([source], stream, read=read)
    source[:] = 99
    for _ in range(3):
        graph.launch(stream)
        assert values_in(device) == values_in(batched) == {arrives}
        sc.copy_batch([device, batched], [bytes(nbytes)] * 2)


def test_the_executable_owns_the_operands(stream):
    source, middle, token = pinned_filled(64, 7), sc.device_empty(64, stream=stream), Token()
    result = pinned_filled(64, 0)
    watches = [weakref.ref(each) for each in (source, token)]
    with capture(stream) as graph:  # It destroys the graph, and keeps the executable.
        sc.copy(middle, source, stream)
        sc.copy(result, middle, stream)
        sc.keep_alive(stream, token)
    del source, middle, token
    for _ in range(3):
        let_releases_run()
        assert all(watch() is not None for watch in watches)
        result[:] = 0
        reuser = device_filled(64, 9, stream)
        graph.launch(stream)
        assert (values_in(reuser), result.tolist()) == ({9}, [7] * 64)
    graph.close()
    eventually(lambda: all(watch() is None for watch in watches))
    with pytest.raises(ValueError, match="closed"):
        graph.launch(stream)


def test_a_launch_in_flight_outlives_its_executable(stream):
    with capture(stream) as graph:
        device = sc.to_device(pinned_filled(64, 7), stream)
    with sc.testing.stall(stream):
        graph.launch(stream)
        graph.close()
        let_releases_run()
        reuser = pinned_filled(64, 9)
    assert (values_in(device), reuser[0]) == ({7}, 9)


def test_a_stream_that_joined_by_an_event_is_captured(stream, other):
    with capture(stream) as graph:
        driver.wait_for(other, stream)
        device = sc.to_device(pinned_filled(64, 7), other)
        driver.wait_for(stream, other)
        copied = sc.to_device(device, stream)
    let_releases_run()
    graph.launch(stream)
    assert values_in(copied) == {7}


def test_a_pageable_destination_is_written_at_each_launch(stream):
    device, host = device_filled(64, 7, stream), pageable_filled(64, 0)
    with capture(stream) as graph:
        sc.copy(host, device, stream)
    assert host.max() == 0
    graph.launch()
    drain(stream)
    assert host.tolist() == [7] * 64


@pytest.mark.parametrize(
    "attempt",
    [
        lambda device, transfer, stream: sc.to_host(device, stream),
        lambda device, transfer, stream: transfer.wait(),
        lambda device, transfer, stream: transfer.done(),
        lambda device, transfer, stream: stream.synchronize(),
        lambda device, transfer, stream: sc.testing.stall(stream).__enter__(),
        lambda device, transfer, stream: sc.copy_rows(
            sc.device_empty(64, stream=stream), device, stream, src_index=device, use_kernel=False
        ),
    ],
)
def test_what_cannot_be_captured_raises_and_the_capture_survives(attempt, stream):
    device = sc.device_empty(64, stream=stream)
    with capture(stream) as graph:
        transfer = sc.copy(device, pinned_filled(64, 7), stream)
        assert transfer.captured
        with pytest.raises(ValueError, match="captured in a graph"):
            attempt(device, transfer, stream)
    graph.launch(stream)
    assert values_in(device) == {7}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda array, _: array,
        lambda array, _: DLPackOnly(array),
        lambda array, on: Foreign.over(array, stream=on),
    ],
)
def test_an_operand_from_a_stream_outside_leaves_the_capture_valid(wrap, stream, other):
    source = wrap(device_filled(64, 7, other), other.handle)
    with capture(stream) as graph:
        device = sc.to_device(source, stream)
    graph.launch(stream)
    assert values_in(device) == {7}


def test_the_legacy_stream_is_refused_while_a_blocking_stream_captures():
    handle, source = driver.create_stream(blocking=True), pinned_filled(64, 7)
    with capture(handle) as graph:
        device = sc.to_device(source, handle)
        with pytest.raises(sc.CudaError, match="legacy default stream cannot be used"):
            sc.copy(device, source, 0)
    graph.launch(handle)
    assert values_in(device, handle) == {7}
    driver.destroy_stream(handle)


def test_dropping_a_shared_array_while_its_stream_captures_is_safe(stream):
    before, shared = sc.stats().device_in_use, sc.device_empty(MIB, stream=stream)
    assert shared.ptr != 0
    with capture(stream) as graph:
        del shared
        let_releases_run()
        host = pinned_filled(8, 0)
        sc.copy(host, np.ones(8, np.uint8), stream)
    graph.launch(stream)
    drain(stream)
    assert host.tolist() == [1] * 8
    eventually(lambda: sc.stats().device_in_use <= before)


def test_an_error_in_the_block_abandons_the_capture(stream):
    with pytest.raises(ZeroDivisionError), capture(stream):
        sc.keep_alive(stream, Token(), 1 / 0)
    assert values_in(sc.to_device(b"\7", stream)) == {7}


def test_another_threads_global_capture_survives_all_that_we_do():
    run_script("""
        from ctypes import byref, c_void_p
        from support import driver

        class Finalizer:
            def __del__(self):  # Outside relaxed mode, this call would lose the capture.
                driver.call("cuStreamQuery", c_void_p(idle))
                finalized.set()

        def use_everything():
            stream = sc.Stream()
            sc.keep_alive(stream, Finalizer())
            sc.keep_alive(stream, Finalizer()).wait()
            for nbytes in (64, MIB, 20 * MIB):
                assert values_in(sc.to_device(pageable_filled(nbytes, 7), stream)) == {7}
                sc.copy(pinned_filled(nbytes, 0), sc.device_empty(nbytes), stream).wait()
            sc.to_device_batch([b"ab"] * 9, stream)[0].__cuda_array_interface__
            sc.batch_mem_op([sc.WriteValue(sc.pinned_empty(1, "u4"), 1)], stream)
            with capture(stream, "thread_local") as ours:
                sc.to_device(b"a", stream)
            with stall(stream):
                ours.launch()
            ours.close()
            del ours
            stream.synchronize()
            host, device = pinned_filled(64, 7), sc.device_empty(64, stream=stream)
            sc.memcpy_async(device.ptr, host.ctypes.data, 64, stream)
            assert values_in(device) == {7} and sc.mem_op_features().wide_values
            assert sc.warm_up() is None and finalized.wait(20)
            del stream
            eventually(lambda: sc.stats().pending == 0)
            assert sc.trim()

        context, graph, finalized = c_void_p(), c_void_p(), threading.Event()
        driver.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        driver.call("cuCtxSetCurrent", context)
        theirs, idle = c_void_p(driver.create_stream()), driver.create_stream()
        driver.call("cuStreamBeginCapture", theirs, 0)
        on_thread(use_everything)
        driver.call("cuStreamEndCapture", theirs, byref(graph))
    """)


def test_a_range_whose_tail_alone_is_registered_can_be_captured(stream):
    whole = np.full(4 * 4096, 7, np.uint8)
    pages = whole[-whole.ctypes.data % 4096 :][: 2 * 4096]
    with driver.registered(pages[4096:]):
        with capture(stream) as graph:
            device = sc.to_device(pages, stream)
        graph.launch()
        assert values_in(device) == {7}
        graph.close()
