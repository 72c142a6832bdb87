"""Contiguous copies: directions, sizes and host objects."""

import array
import ctypes
import inspect
import mmap

import numpy as np
import pytest

import streamcopy as sc
from support import driver
from support.basics import KIB, MIB, drain, pinned_filled, random_bytes, run_script, values_in
from support.memory import KINDS, Foreign, Memory

DTYPES = [
    *"?bBhHiIqQefdgFDG",
    ">i4",
    "S3",
    "U2",
    "V5",
    "M8[ns]",
    "m8[D]",
    [("a", "u1"), ("b", "f8", (2,))],
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
]


@pytest.mark.parametrize("nbytes", [0, 1, 4097, 96 * KIB + 1, 5 * MIB + 3])
@pytest.mark.parametrize("src_kind", KINDS)
@pytest.mark.parametrize("dst_kind", KINDS)
def test_every_direction_moves_exactly_the_range(dst_kind, src_kind, nbytes, any_stream):
    dst = Memory(dst_kind, random_bytes(nbytes + 64, seed=1), any_stream)
    src = Memory(src_kind, random_bytes(nbytes + 64, seed=2), any_stream)
    sc.copy(dst.bytes_at(13, nbytes), src.bytes_at(7, nbytes), any_stream).wait()
    dst.model[13 : 13 + nbytes] = src.model[7 : 7 + nbytes]
    dst.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (3, 5)])
def test_a_round_trip_keeps_dtype_shape_and_bytes(dtype, shape, stream):
    host = np.empty(shape, dtype)
    host.reshape(-1).view(np.uint8)[:] = random_bytes(host.nbytes)
    device = sc.to_device(host, stream)
    back = sc.to_host(device)
    assert (device.shape, device.dtype, device.nbytes) == (shape, host.dtype, host.nbytes)
    assert (back.shape, back.dtype) == (shape, host.dtype)
    assert ctypes.string_at(back.ctypes.data, back.nbytes) == ctypes.string_at(
        host.ctypes.data, host.nbytes
    )


def mapped(content):
    memory = mmap.mmap(-1, len(content))
    memory.write(content)
    return memory


@pytest.mark.parametrize(
    "make",
    [
        bytearray,
        mapped,
        lambda content: memoryview(bytearray(b"xx" + content + b"y"))[2:-1],
        lambda content: array.array("h", content),
        lambda content: (ctypes.c_int32 * 2).from_buffer_copy(content),
        lambda content: memoryview(bytearray(content)).cast("B", (2, 4)),
    ],
)
def test_buffers_work_as_source_and_destination(make, stream):
    device = sc.to_device(make(b"abcdefgh"), stream)
    target = make(bytes(8))
    sc.copy(target, device, stream)
    assert bytes(target) == b"abcdefgh"


def test_bytes_and_scalars_are_sources(stream):
    assert sc.to_host(sc.to_device(b"abc", stream)).tolist() == [97, 98, 99]
    assert sc.to_host(sc.to_device(b"", stream)).shape == (0,)
    assert sc.to_host(sc.to_device(np.float32(1.5), stream))[()] == np.float32(1.5)


def test_plain_bytes_pair_with_any_dtype_of_the_same_size(stream):
    device = sc.device_empty((2, 2), "<i2", stream)
    sc.copy(device, b"\1\0\2\0\3\0\4\0")
    assert sc.to_host(device).tolist() == [[1, 2], [3, 4]]


def test_managed_memory_is_an_operand(stream):
    with driver.managed(4096) as address:
        managed = Foreign(address, (4096,))
        sc.copy(managed, pinned_filled(4096, 7), stream)
        assert values_in(managed, stream) == {7}


def test_registered_memory_is_not_staged(stream):
    with driver.registered(np.frombuffer(mapped(b"\7" * 8192), np.uint8)) as host:
        device = sc.to_device(host, stream)
        assert not sc.explain(device, host, stream).staged
        assert values_in(device) == {7}


@pytest.mark.parametrize("part", [slice(0, 4096), slice(4096, 8192), slice(8192, None)])
def test_partly_registered_memory_is_copied_whole(part, stream):
    host = np.frombuffer(mapped(b"\7" * 12288), np.uint8)
    with driver.registered(host[part]):
        device = sc.to_device(host, stream)
        host[:] = 0
        sc.copy(host, device, stream).wait()
    assert set(host.tolist()) == {7}


def test_over_4_gib_goes_both_ways_within_the_staging_budget():
    run_script("""
        nbytes = (4 << 30) + 4099
        host = np.zeros(nbytes, np.uint8)
        marks = [0, 2**31, 2**32 - 1, 2**32, nbytes - 1]
        host[marks] = [1, 2, 3, 4, 5]
        stream = sc.Stream()
        device = sc.to_device(host, stream)
        host[marks] = 9
        sc.copy(host, device, stream)
        assert host[marks].tolist() == [1, 2, 3, 4, 5] and np.count_nonzero(host) == 5
        assert sc.stats().staging_bytes <= 256 * MIB
    """)


def test_new_arrays_have_the_shape_and_alignment_asked_for(stream):
    device, pinned = sc.device_empty([3, np.int64(5)], np.float16, stream), sc.pinned_empty(7, "i8")
    assert (device.shape, device.dtype, device.nbytes, device.ptr % 256) == ((3, 5), "f2", 30, 0)
    assert (pinned.shape, pinned.dtype, pinned.ctypes.data % 256) == ((7,), "i8", 0)
    assert repr(device) == "<streamcopy.DeviceArray (3, 5) float16 on device 0>"
    assert (sc.device_empty(0).ptr, sc.pinned_empty((0, 2)).shape) == (0, (0, 2))


def test_a_transfer_reports_and_times_out(stream):
    with sc.testing.stall(stream):
        transfer = sc.keep_alive(stream)
        assert not transfer.done()
        with pytest.raises(TimeoutError, match=r"0\.01 s"):
            transfer.wait(timeout=0.01)
    drain(stream)
    assert transfer.done()


def test_the_watchdog_frees_a_stream_that_the_block_waits_for(stream):
    with pytest.raises(TimeoutError, match="watchdog"), sc.testing.stall(stream, timeout=0.05):
        stream.synchronize()


def test_signatures_can_be_inspected_and_used_by_keyword(stream):
    assert str(inspect.signature(sc.copy)) == (
        "(dst, src, stream=None, *, read='auto', wait_producer=True, cast=False)"
    )
    assert sc.to_host(stream=stream, src=sc.to_device(stream=stream, src=b"a")).tolist() == [97]
