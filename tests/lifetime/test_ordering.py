"""Which stream `None` means, and what `wait_producer` waits for."""

from types import SimpleNamespace

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import capture, stall
from support import driver
from support.basics import MIB, device_filled, drain, pinned_filled, values_in
from support.memory import DLPackOnly, Foreign, LegacyDLPack

WRAPPERS = {
    "DeviceArray": lambda array, stream: array,
    "array interface": lambda array, stream: Foreign.over(array, stream=stream.handle),
    "DLPack": lambda array, stream: DLPackOnly(array),
    "legacy DLPack": lambda array, stream: LegacyDLPack(array),
}
CALLS = {
    "copy": sc.copy,
    "copy_batch": lambda dst, src, stream: sc.copy_batch([dst], [src], stream),
    "copy_rows": sc.copy_rows,
}


def assert_held_up(transfer):
    with pytest.raises(TimeoutError):
        transfer.wait(0.02)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_data_still_being_produced_is_not_read_early(wrap, call, stream, other):
    array, fresh, result = device_filled(64, 1, other), pinned_filled(64, 7), pinned_filled(64, 0)
    with stall(other):
        sc.memcpy_async(array.ptr, fresh.ctypes.data, 64, other)
        transfer = call(result, wrap(array, other), stream)
        assert_held_up(transfer)
    transfer.wait()
    assert result.tolist() == [7] * 64


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_wait_can_be_switched_off(wrap, stream, other):
    array, result = device_filled(64, 1, other), pinned_filled(64, 0)
    with stall(other):
        sc.copy(array, pinned_filled(64, 7), other)
        sc.copy(result, wrap(array, other), stream, wait_producer=False).wait()
    assert result.tolist() == [1] * 64


def test_a_destination_is_not_overwritten_under_a_read_on_its_own_stream(stream, other):
    array, result = device_filled(64, 1, other), pinned_filled(64, 0)
    with stall(other):
        sc.copy(result, array, other)
        assert_held_up(sc.copy(array, pinned_filled(64, 7), stream))
    assert (values_in(array), result.tolist()) == ({7}, [1] * 64)


@pytest.mark.parametrize("read", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("write", CALLS.values(), ids=CALLS)
def test_a_write_follows_a_read_on_any_stream(read, write, stream, other):
    array, result = device_filled(64, 1, sc.Stream()), pinned_filled(64, 0)
    with stall(other):
        read(result, array, other)
        assert_held_up(write(array, pinned_filled(64, 7), stream))
    assert (values_in(array), result.tolist()) == ({7}, [1] * 64)


def test_writes_on_two_streams_happen_in_program_order(stream, other):
    array = device_filled(64, 1, sc.Stream())
    with stall(other):
        sc.copy(array, pinned_filled(64, 2), other)
        assert_held_up(sc.copy(array, pinned_filled(64, 3), stream))
    assert values_in(array) == {3}


def test_a_read_does_not_wait_for_a_read(stream, other):
    array, result = device_filled(64, 7, sc.Stream()), pinned_filled(64, 0)
    with stall(other):
        sc.copy(pinned_filled(64, 0), array, other)
        sc.copy(result, array, stream).wait(5)
    assert result.tolist() == [7] * 64


def test_a_call_behind_a_memory_wait_is_not_followed(stream, other):
    """The program fills the array, and only then lets the reader go."""
    array, result = device_filled(64, 1, sc.Stream()), pinned_filled(64, 0)
    flag = pinned_filled(4, 0).view("u4")
    sc.batch_mem_op([sc.WaitValue(flag, 1)], other)
    try:
        read = sc.copy(result, array, other)
        sc.copy(array, pinned_filled(64, 7), stream).wait(5)
    finally:
        flag[0] = 1
    read.wait(20)
    assert result.tolist() == [7] * 64


def test_calls_on_two_streams_of_one_capture_happen_in_program_order(stream, other):
    array, result = device_filled(MIB, 1, stream), pinned_filled(MIB, 0)
    with capture(stream) as graph:
        driver.wait_for(other, stream)
        sc.copy(array, pinned_filled(MIB, 7), other)
        sc.copy(result, array, stream)  # It also joins `other`, or the capture could not end.
    graph.launch()
    drain(stream)
    assert set(result.tolist()) == {7}


class LikeNumba(Foreign):
    __module__ = "numba.cuda.cudadrv.devicearray"


class LikeWarp:
    """A version 2 interface, and a `__dlpack__` that orders."""

    def __init__(self, array, stream):
        self.array, self.stream = array, stream
        self.__cuda_array_interface__ = Foreign.over(array, version=2).__cuda_array_interface__

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        driver.wait_for(SimpleNamespace(handle=stream), self.stream)


@pytest.mark.parametrize("library", ["Numba", "Warp"])
def test_a_producer_that_names_no_stream_is_waited_for(library, stream, other):
    array, fresh, result = device_filled(64, 1, other), pinned_filled(64, 7), pinned_filled(64, 0)
    theirs = 0 if library == "Numba" else other
    source = LikeNumba.over(array, stream=None) if library == "Numba" else LikeWarp(array, other)
    with stall(theirs):
        sc.memcpy_async(array.ptr, fresh.ctypes.data, 64, theirs)
        assert_held_up(transfer := sc.copy(result, source, stream))
    transfer.wait()
    assert result.tolist() == [7] * 64


def test_a_write_from_another_stream_comes_before_later_reads_and_exports(stream, other):
    array, result = device_filled(64, 1, stream), pinned_filled(64, 0)
    with stall(other):
        sc.copy(array, pinned_filled(64, 7), other)
        assert array.__cuda_array_interface__["stream"] == stream.handle
        sc.memcpy_async(result.ctypes.data, array.ptr, 64, stream)
        assert_held_up(sc.keep_alive(stream))
    drain(stream)
    assert result.tolist() == [7] * 64


def test_even_without_the_wait_memory_is_not_used_before_it_is_allocated(stream, other):
    source = pinned_filled(MIB, 7)
    with stall(other):
        array = sc.device_empty(MIB, stream=other)
        assert_held_up(sc.copy(array, source, stream, wait_producer=False))
    assert values_in(array) == {7}


@pytest.mark.parametrize("name", ["DeviceArray", "array interface"])
def test_none_is_the_operands_stream(name, stream):
    operand = WRAPPERS[name](device_filled(64, 1, stream), stream)
    assert sc.explain(operand, bytes(64)).api == "memcpy_batch_async"
    with stall(stream):
        assert_held_up(sc.keep_alive(None, "anything", operand))
        assert_held_up(sc.copy(operand, bytes(64), wait_producer=False))


def test_none_is_otherwise_the_legacy_stream(stream):
    operand = Foreign.over(device_filled(64, 1, stream))
    assert "legacy" in sc.explain(operand, bytes(64)).reason


def test_a_dlpack_producer_is_told_the_stream_or_nothing(stream):
    device, host = DLPackOnly(device_filled(8, 1, stream)), DLPackOnly(np.zeros(8, "u1"))
    sc.copy(host, device, stream)
    sc.copy(host, device)
    sc.explain(host, device, stream)
    assert (device.streams, host.streams) == ([stream.handle, 1, -1], [None] * 3)


def test_a_stream_may_be_any_object_with_the_protocol_or_an_integer(stream):
    class Theirs:
        def __cuda_stream__(self):
            return 0, stream.handle

    with stall(stream):
        for spelling in (Theirs(), stream.handle, np.uint64(stream.handle)):
            assert not sc.keep_alive(spelling).done()
