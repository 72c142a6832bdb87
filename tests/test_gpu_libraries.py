"""PyTorch, CuPy, Numba, JAX and cuda.core themselves. The protocols' tests need no GPU."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import stall
from support.basics import drain, let_releases_run, pinned_filled, values_in

pytestmark = pytest.mark.gpu
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
VALUES = np.arange(12, dtype="f4").reshape(3, 4)


def library(name):
    return pytest.importorskip(name, reason=f"needs {name}")


class TestTorch:
    @pytest.fixture
    def torch(self):
        return library("torch")

    @pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e5m2"])
    def test_tensors_go_both_ways(self, name, torch):
        source = torch.from_numpy(VALUES).to(getattr(torch, name)).pin_memory()
        tensor = torch.empty((4, 3), dtype=source.dtype, device="cuda").T
        sc.copy(tensor, source, torch.cuda.current_stream())
        device = sc.to_device(tensor.requires_grad_(name == "float32"))
        taken = torch.from_dlpack(device)
        assert (taken.data_ptr(), taken.cpu().tolist()) == (device.ptr, source.tolist())

    @pytest.mark.parametrize("named", [False, True])
    def test_a_slow_kernel_is_not_overtaken(self, named, torch, stream):
        result = pinned_filled(64, 0)
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.ones(64, dtype=torch.uint8, device="cuda")
            torch.cuda._sleep(1)  # Loads the kernel.
            torch.cuda._sleep(400_000_000)
            tensor.fill_(7)
            transfer = sc.copy(result, tensor, stream if named else None)
        assert not transfer.done()
        transfer.wait(20)
        assert result.tolist() == [7] * 64

    def test_it_takes_ours_through_the_array_interface(self, torch, stream):
        device = sc.to_device(VALUES, stream)
        stream.synchronize()  # PyTorch ignores the interface's stream.
        taken = torch.as_tensor(device, device="cuda")
        assert (taken.data_ptr(), taken.tolist()) == (device.ptr, VALUES.tolist())

    def test_rows_move_by_its_device_index(self, torch):
        table, result = torch.from_numpy(VALUES).cuda(), torch.zeros(2, 4).pin_memory()
        index = torch.tensor([2, 0], dtype=torch.int32, device="cuda")
        sc.copy_rows(result, table, src_index=index).wait(20)
        assert result.tolist() == VALUES[[2, 0]].tolist()

    @pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
    def test_its_capture_works(self, mode, torch):
        graph, source = torch.cuda.CUDAGraph(), pinned_filled(64, 42)
        tensor = torch.zeros(64, dtype=torch.uint8, device="cuda")
        with torch.cuda.graph(graph, capture_error_mode=mode):
            sc.copy(tensor, source)
            snapshot = sc.to_device(source, torch.cuda.current_stream(), read="now")
        source[:] = 99
        del source
        let_releases_run()
        for _ in range(3):
            graph.replay()
            torch.cuda.synchronize()
            assert (values_in(tensor), values_in(snapshot)) == ({99}, {42})


class TestCuPy:
    @pytest.fixture
    def cupy(self):
        return library("cupy")

    def test_arrays_go_both_ways(self, cupy):
        with cupy.cuda.Stream(non_blocking=True) as theirs:
            array = cupy.zeros((6, 4), "f4")
            sc.copy(array[::2], VALUES)
            device = sc.to_device(array[::-1], theirs)
            for taken in (cupy.asarray(device), cupy.from_dlpack(device)):
                assert taken.data.ptr == device.ptr
                assert np.array_equal(taken.get()[::-1][::2], VALUES)

    @pytest.mark.parametrize("dtype", ["?", "i2", "f2", "c8"])
    def test_arrays_are_read_as_their_own_interface_describes_them(self, dtype, cupy):
        whole = cupy.asarray(VALUES.astype(dtype))
        for array in (whole, whole.T, whole[1:, ::-2], whole[1, 2], whole[:0]):
            ours = sc.to_host(array)
            theirs = sc.to_host(
                SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)
            )
            np.testing.assert_array_equal(ours, theirs, strict=True)
            np.testing.assert_array_equal(ours, array.get(), strict=True)

    @pytest.mark.parametrize("default", [False, True])
    def test_its_current_stream_is_waited_for(self, default, cupy, stream):
        result = pinned_filled(64, 0)
        with cupy.cuda.Stream.null if default else cupy.cuda.Stream(non_blocking=True) as theirs:
            array = cupy.ones(64, "u1")
            with stall(theirs):
                array.data.memset_async(7, 64, theirs)
                transfer = sc.copy(result, array, stream)
                with pytest.raises(TimeoutError):
                    transfer.wait(0.02)
        transfer.wait(20)
        assert result.tolist() == [7] * 64

    def test_its_managed_memory_works(self, cupy, stream):
        array = cupy.ndarray((3, 4), "f4", cupy.cuda.malloc_managed(VALUES.nbytes))
        sc.copy(array, VALUES, stream)
        assert np.array_equal(sc.to_host(sc.to_device_batch([array.T], stream)[0]), VALUES.T)

    def test_its_capture_works(self, cupy):
        with cupy.cuda.Stream(non_blocking=True) as theirs:
            theirs.begin_capture()
            device = sc.to_device(pinned_filled(64, 7), theirs)
            graph = theirs.end_capture()
            let_releases_run()
            graph.launch(theirs)
        assert values_in(device) == {7}


def test_numba_arrays_go_both_ways():
    cuda = library("numba.cuda")
    theirs = cuda.stream()
    array = cuda.device_array((3, 4), "f4", stream=theirs)
    sc.copy(array, VALUES)
    device = sc.to_device(array, theirs)
    taken = cuda.as_cuda_array(device)
    assert taken.__cuda_array_interface__["data"][0] == device.ptr
    assert np.array_equal(taken.copy_to_host(), VALUES)


def test_numbas_pinned_and_mapped_arrays_are_not_staged(stream):
    cuda, device = library("numba.cuda"), sc.to_device(VALUES, stream)
    for make in (cuda.pinned_array, cuda.mapped_array):
        host = make((3, 4), "f4")
        assert not sc.explain(host, device, stream).staged
        sc.copy(host, device, stream).wait(20)
        assert np.array_equal(host, VALUES)


def test_a_jax_bfloat16_array_keeps_its_dtype(stream):
    array = library("jax.numpy").asarray(VALUES, "bfloat16")
    np.testing.assert_array_equal(sc.to_host(array, stream), np.asarray(array), strict=True)


def test_jax_arrays_are_sources_and_take_ours(stream):
    jnp = library("jax.numpy")
    array = jnp.asarray(VALUES) + 1
    device = sc.to_device(array, stream)
    taken = jnp.from_dlpack(device)
    assert taken.unsafe_buffer_pointer() == device.ptr
    assert np.array_equal(taken, VALUES + 1)
    with pytest.raises(ValueError, match="read-only"):
        sc.copy(array, VALUES, stream)


def test_cuda_core_buffers_streams_and_capture_work():
    core = library("cuda.core")
    gpu = core.Device()
    gpu.set_current()
    theirs = gpu.create_stream()
    buffer = gpu.allocate(64, stream=theirs)
    sc.copy(buffer, b"\7" * 64, theirs)
    assert values_in(buffer, theirs) == {7}
    builder = gpu.create_graph_builder().begin_building()
    device = sc.to_device(pinned_filled(64, 9), builder.stream)
    graph = builder.end_building().complete()
    graph.launch(theirs)
    drain(theirs)
    assert values_in(device, theirs) == {9}
    view = library("cuda.core.utils").StridedMemoryView.from_dlpack(device, stream_ptr=-1)
    assert view.ptr == device.ptr
