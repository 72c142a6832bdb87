"""The array protocols, and the libraries that need no GPU."""

import ml_dtypes
import numpy as np
import pytest

import streamcopy as sc
from support.basics import device_filled, eventually, let_releases_run, pinned_filled, values_in
from support.consumers import Taken
from support.memory import DLPackOnly, Foreign, LegacyDLPack


def test_the_array_interface_is_version_3(stream):
    array = sc.device_empty((2, 3), "<f4", stream)
    assert array.__cuda_array_interface__ == {
        "version": 3,
        "shape": (2, 3),
        "typestr": "<f4",
        "data": (array.ptr, False),
        "strides": None,
        "stream": stream.handle,
    }
    assert sc.device_empty(1).__cuda_array_interface__["stream"] == 1


@pytest.mark.parametrize("wrap", [DLPackOnly, LegacyDLPack])
@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "c16", "bfloat16", "float8_e5m2"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_dlpack_carries_shape_and_dtype(shape, dtype, wrap, stream):
    host = np.ones(shape, getattr(ml_dtypes, dtype, dtype))
    back = sc.to_host(wrap(sc.to_device(host, stream)), stream)
    assert (back.shape, back.dtype, back.tobytes()) == (shape, host.dtype, host.tobytes())


def test_a_capsule_keeps_the_memory_until_it_is_dropped(stream, settled):
    before = sc.stats().device_in_use
    capsule = sc.device_empty(8, stream=stream).__dlpack__(max_version=(1, 0))
    let_releases_run()
    assert sc.stats().device_in_use == before + 256
    del capsule
    eventually(lambda: sc.stats().device_in_use == before)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u1", {"dl_device": (1, 0), "copy": False}),
        ("u1", {"dl_device": (4, 0)}),
        (">i4", {}),
        ("S2", {}),
    ],
)
def test_what_dlpack_cannot_express_is_a_buffer_error(dtype, options):
    with pytest.raises(BufferError):
        sc.device_empty(1, dtype).__dlpack__(**options)


@pytest.mark.parametrize("consumer", [None, -1, "other"])
def test_dlpack_makes_a_copy_if_asked(consumer, stream, other):
    array = sc.to_device(pinned_filled(64, 7), stream)
    on = other.handle if consumer == "other" else consumer
    taken = Taken(array.__dlpack__(stream=on, max_version=(1, 0), copy=True))
    sc.copy(array, bytes(64))
    reader = other if consumer == "other" else 0
    assert (values_in(Foreign(taken.address, (64,)), reader), taken.flags) == ({7}, 2)
    assert values_in(array) == {0}


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_numpy_takes_a_copy_on_the_host(shape, stream):
    if np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("needs NumPy 2.1")
    values = np.full(shape, 1.5, "f4")
    taken = np.from_dlpack(sc.to_device(values, stream), device="cpu")
    np.testing.assert_array_equal(taken, values, strict=True)


def test_records_and_extension_types_survive_the_array_interface(stream):
    records = sc.to_device(np.array([(1, 2.5)], [("a", "u1"), ("b", "f4")]), stream)
    wrapped = Foreign.over(records, descr=records.__cuda_array_interface__["descr"])
    assert sc.to_host(wrapped, stream).tolist() == [(1, 2.5)]
    halves = sc.to_device(np.array([1.5], ml_dtypes.bfloat16), stream)
    wrapped = Foreign.over(halves)
    wrapped.dtype = halves.dtype
    assert sc.to_host(wrapped, stream).astype("f4").tolist() == [1.5]


def test_a_read_only_dlpack_export_is_no_destination(stream):
    with pytest.raises(ValueError, match="read-only"):
        sc.copy(DLPackOnly(np.frombuffer(bytes(8), "u1")), bytes(8), stream)


def test_an_array_that_looks_like_jax_is_a_source_only(stream):
    like_jax = type("ArrayImpl", (LegacyDLPack,), {"__module__": "jaxlib._jax"})
    array = like_jax(device_filled(8, 7, stream))
    with pytest.raises(ValueError, match="dst is read-only"):
        sc.copy(array, bytes(8), stream, wait_producer=False)
    assert (values_in(array, stream), array.streams) == ({7}, [None, stream.handle])


def test_arrow_buffers_are_plain_bytes_and_arrow_arrays_are_sources(stream):
    pa = pytest.importorskip("pyarrow", reason="needs pyarrow")
    column = pa.array([1, 2, 3], pa.int32())
    device = sc.device_empty(3, "i4", stream)
    sc.copy(device, column.buffers()[1][:12])
    target = pa.allocate_buffer(12)
    sc.copy(target, device)
    assert np.frombuffer(target, "i4").tolist() == [1, 2, 3]
    assert sc.to_host(sc.to_device(column[1:], stream)).tolist() == [2, 3]
    for immutable in (column, pa.py_buffer(bytes(12))):
        with pytest.raises(ValueError, match="read-only"):
            sc.copy(immutable, device)
