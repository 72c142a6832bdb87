"""The array protocols, and the libraries that need no GPU."""

import asyncio
import weakref

import ml_dtypes
import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import stall
from support.basics import device_filled, eventually, let_releases_run, pinned_filled, values_in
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


def test_a_capsule_keeps_the_array_until_it_is_dropped(stream):
    array = sc.device_empty(8, stream=stream)
    watch, capsule = weakref.ref(array), array.__dlpack__(max_version=(1, 0))
    del array
    let_releases_run()
    assert watch() is not None
    del capsule
    eventually(lambda: watch() is None)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("u1", {"copy": True}), ("u1", {"dl_device": (1, 0)}), (">i4", {}), ("S2", {})],
)
def test_what_dlpack_cannot_express_is_a_buffer_error(dtype, options):
    with pytest.raises(BufferError):
        sc.device_empty(1, dtype).__dlpack__(**options)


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


class TestTorchOnTheHost:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch", reason="needs PyTorch")

    @pytest.mark.parametrize("name", ["float32", "bool", "bfloat16", "float8_e4m3fn", "complex64"])
    def test_dtypes_and_views_round_trip(self, name, torch, stream):
        dtype = getattr(torch, name)
        source = torch.arange(12.0).reshape(3, 4).to(dtype).T[1:]
        device = sc.device_empty(source.shape, dtype, stream)
        target = torch.zeros(source.shape).to(dtype)
        sc.copy(device, source)
        sc.copy(target, device)
        assert (device.dtype.name, target.tolist()) == (name, source.tolist())

    def test_a_tensor_that_requires_grad_works(self, torch, stream):
        weights = torch.nn.Parameter(torch.ones(2))
        assert sc.to_host(sc.to_device(weights * 2, stream)).tolist() == [2, 2]
        sc.copy(weights, np.array([3, 4], "f4"), stream)
        assert weights.tolist() == [3, 4]

    def test_a_pytorch_without_the_c_functions_works_through_dlpack(self, torch, stream):
        older = type("Older", (torch.Tensor,), {"__dlpack_c_exchange_api__": None})
        tensor = torch.ones(2, requires_grad=True).as_subclass(older)
        assert sc.to_host(sc.to_device(tensor, stream)).tolist() == [1, 1]

    def test_tensors_serve_as_indices_and_tables(self, torch, stream):
        table, rows = sc.to_device(np.arange(4, dtype="u1"), stream), np.zeros(2, "u1")
        sc.copy_rows(rows, table, src_index=torch.tensor([3, 1]))
        sc.copy_pointers([rows.ctypes.data], torch.tensor([table.ptr + 2]), 1, keep=table)
        assert rows.tolist() == [2, 1]

    def test_tensors_whose_memory_is_not_their_values_are_refused(self, torch, stream):
        lazy = torch.ones(9, dtype=torch.complex64).conj()
        for tensor in (lazy, lazy.imag, lazy.imag[0]):
            with pytest.raises(ValueError, match="resolve_conj"):
                sc.to_device(tensor, stream)
        for tensor in (torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
            with pytest.raises(TypeError, match="src is no dense array"):
                sc.to_device(tensor, stream)


class TestAwait:
    def test_the_loop_runs_and_does_not_poll(self, stream):
        async def main():
            loop = asyncio.get_running_loop()
            with stall(stream):
                task = asyncio.ensure_future(sc.copy(host, device, stream))
                await asyncio.sleep(0.02)
                assert (task.done(), loop._scheduled, list(loop._ready)) == (False, [], [])
            await asyncio.wait_for(task, 20)
            await sc.copy(bytearray(64), device)

        host, device = pinned_filled(64, 0), device_filled(64, 7, stream)
        asyncio.run(main())
        assert host.tolist() == [7] * 64

    def test_cancelling_releases_nothing_early(self, stream):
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
