"""PyTorch, CuPy, Numba, JAX and cuda.core themselves. The protocols' tests need no GPU."""

import gc
import os
from types import SimpleNamespace

import numpy as np
import pytest

import streamcopy as sc
from streamcopy import _interop
from streamcopy.testing import stall
from support import driver
from support.basics import (
    MIB,
    drain,
    eventually,
    let_releases_run,
    pinned_filled,
    release_thread_blocked,
    values_in,
)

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
        source = pinned_filled(256 * MIB, 0)
        for value in range(1, 4):
            source[-MIB:] = value
            taken = torch.as_tensor(device := sc.to_device(source, stream), device="cuda")
            assert (taken[-1].item(), taken.data_ptr()) == (value, device.ptr)

    def test_a_dropped_tensor_is_not_overwritten_under_its_kernels(self, torch, stream):
        ones, twos = pinned_filled(4 * MIB, 1), pinned_filled(4 * MIB, 2)
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(5):
                tensor = torch.from_dlpack(sc.to_device(ones, stream))
                torch.cuda._sleep(60_000_000)
                seen = tensor.clone()
                del tensor
                let_releases_run()
                reusers = [sc.to_device(twos, stream) for _ in range(4)]
                assert (seen.max().item(), values_in(reusers[0])) == (1, {2})

    @pytest.mark.parametrize("swap", ["half", "data"])
    def test_a_parameters_storage_is_held(self, swap, torch, stream):
        module, result = torch.nn.Linear(512, 512).cuda(), sc.pinned_empty((512, 512), "f4")
        expected = module.weight.detach().cpu().numpy()
        warm = [torch.full((512, 512), 9.0, device="cuda").half() for _ in range(8)]
        with stall(stream):
            transfer = sc.copy(result, module.weight, stream)
            if swap == "half":
                module.half()
            else:
                module.weight.data = warm[0]
            warm += [torch.full((512, 512), 9.0, device="cuda") for _ in range(2)]
            torch.cuda.current_stream().synchronize()
        transfer.wait(20)
        assert np.array_equal(result, expected)

    def test_an_external_stream_is_not_trusted_to_last(self, torch, stream):
        handle = driver.create_stream()
        with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
            tensor = torch.from_dlpack(sc.to_device(VALUES, stream))
            assert _interop.owner_of(handle, 0, True) is None
        driver.destroy_stream(handle)
        assert tensor.tolist() == VALUES.tolist()
        del tensor
        eventually(sc.trim)

    def test_it_takes_a_copy(self, torch, stream):
        device = sc.to_device(VALUES, stream)
        taken = torch.from_dlpack(device, copy=True)
        assert (taken.data_ptr() != device.ptr, taken.tolist()) == (True, VALUES.tolist())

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


def test_numbas_default_stream_is_waited_for(stream):
    cuda = library("numba.cuda")
    array, fresh, result = (
        cuda.to_device(np.ones(64, "u1")),
        pinned_filled(64, 7),
        pinned_filled(64, 0),
    )
    with stall(0):
        sc.memcpy_async(array.__cuda_array_interface__["data"][0], fresh.ctypes.data, 64, 0)
        transfer = sc.copy(result, array, stream)
        with pytest.raises(TimeoutError):
            transfer.wait(0.02)
    transfer.wait(20)
    assert result.tolist() == [7] * 64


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


@pytest.mark.parametrize("take", ["asarray", "from_dlpack"])
def test_jax_holds_what_it_takes_and_then_lets_it_go(take, stream, settled):
    before = sc.stats().device_in_use
    taken = getattr(library("jax.numpy"), take)(sc.to_device(pinned_filled(MIB, 1), stream))
    let_releases_run()
    reusers = [sc.to_device(pinned_filled(MIB, 2), stream) for _ in range(4)]
    assert (values_in(reusers[0]), int(taken.max())) == ({2}, 1)
    del taken, reusers
    eventually(lambda: gc.collect() >= 0 and sc.stats().device_in_use <= before)


def test_a_jax_array_can_be_donated_after_synchronize(stream, other):
    jax = library("jax")
    step, array = jax.jit(lambda x: x + 1, donate_argnums=0), jax.numpy.zeros(1024)
    step(array + 1).block_until_ready()
    with release_thread_blocked(other):
        sc.to_device(array, stream)
        stream.synchronize()
        address = array.unsafe_buffer_pointer()
        assert (step(array).unsafe_buffer_pointer(), array.is_deleted()) == (address, True)


def test_a_cuda_core_stream_may_be_closed_with_work_pending(stream):
    gpu = library("cuda.core").Device()
    gpu.set_current()
    theirs, result = gpu.create_stream(), pinned_filled(64, 0)
    device = sc.to_device(pinned_filled(64, 1), theirs)
    with stall(theirs):
        sc.memcpy_async(result.ctypes.data, device.ptr, 64, theirs)
        finished = sc.keep_alive(theirs)
        theirs.close()
        del device
        reusers = [sc.to_device(pinned_filled(64, 2), stream) for _ in range(8)]
        let_releases_run()
    finished.wait(20)
    assert (result.tolist(), values_in(reusers[0])) == ([1] * 64, {2})
    eventually(sc.trim)


def test_cuda_core_buffers_streams_and_capture_work():
    core = library("cuda.core")
    gpu = core.Device()
    gpu.set_current()
    theirs = gpu.create_stream()
    buffer = gpu.allocate(64, stream=theirs)
    sc.copy(buffer, np.full(64, 7, "u1").view("f4"), theirs)
    assert values_in(buffer, theirs) == {7}
    builder = gpu.create_graph_builder().begin_building()
    device = sc.to_device(pinned_filled(64, 9), builder.stream)
    graph = builder.end_building().complete()
    graph.launch(theirs)
    drain(theirs)
    assert values_in(device, theirs) == {9}
    view = library("cuda.core.utils").StridedMemoryView.from_dlpack(device, stream_ptr=-1)
    assert view.ptr == device.ptr
