"""Promise 7: bad input raises first, and nothing is queued or kept."""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import stall
from support.basics import device_filled, pinned_filled, run_script, values_in
from support.memory import Foreign

U32 = np.zeros(16, np.uint32)


def repeated(array):
    return np.lib.stride_tricks.as_strided(array, (64,), (0,))


# d: 64 bytes on the device. h: 64 pinned bytes. s: the stream.
CASES = [
    (lambda d, h, s: sc.copy(d, h[:63], s), ValueError, "src has 63 bytes but dst has 64; slice"),
    (lambda d, h, s: sc.copy(h.view("f4"), U32, s), TypeError, "dtype uint32 but dst has float32"),
    (lambda d, h, s: sc.copy(h.view("u4").reshape(4, 4), U32, s), ValueError, r"shape \(16,\)"),
    (lambda d, h, s: sc.copy(h.view(">u4"), U32, s), TypeError, "dtype"),
    (lambda d, h, s: sc.copy(bytes(64), d, s), ValueError, "dst is read-only"),
    (lambda d, h, s: sc.copy(np.frombuffer(bytes(64), "u1"), d, s), ValueError, "read-only"),
    (lambda d, h, s: sc.copy(Foreign.over(d, read_only=True), h, s), ValueError, "read-only"),
    (lambda d, h, s: sc.copy(np.uint64(0), h[:8], s), ValueError, "read-only"),
    (lambda d, h, s: sc.copy(d, np.empty(8, object), s), TypeError, "src .* objects"),
    (lambda d, h, s: sc.copy(d, memoryview(np.empty(8, object)), s), TypeError, "objects"),
    (lambda d, h, s: sc.to_device(np.zeros(1, [("a", "O")]), s), TypeError, "objects"),
    (lambda d, h, s: sc.copy(d, np.ma.array(h), s), TypeError, "masked"),
    (lambda d, h, s: sc.copy(d, d, s), ValueError, "overlap"),
    (lambda d, h, s: sc.copy(h[1:], h[:-1], s), ValueError, "overlap"),
    (lambda d, h, s: sc.copy(h[::-1], h, s), ValueError, "overlap"),
    (lambda d, h, s: sc.copy(repeated(h), d, s), ValueError, "dst overlaps itself"),
    (lambda d, h, s: sc.copy(d, Foreign(0, (64,)), s), ValueError, "src is a null address with 64"),
    (lambda d, h, s: sc.copy(Foreign(U32.ctypes.data, (64,)), h, s), ValueError, "does not know"),
    (lambda d, h, s: sc.copy(d, Foreign(d.ptr, (2**40, 2**40)), s), ValueError, "no address space"),
    (lambda d, h, s: sc.copy(h, Foreign.over(d, strides=(1, 1)), s), ValueError, "strides"),
    (lambda d, h, s: sc.copy(h, Foreign.over(d, mask=d), s), TypeError, "mask"),
    (
        lambda d, h, s: sc.copy(d, SimpleNamespace(__cuda_array_interface__={}), s),
        TypeError,
        "dict",
    ),
    (lambda d, h, s: sc.copy([0] * 64, d, s), TypeError, "dst is a list; pass an object with"),
    (lambda d, h, s: sc.to_device([[1], [2, 3]], s), ValueError, "src is ragged"),
    (lambda d, h, s: sc.to_device([1, None], s), ValueError, "src has missing values"),
    (lambda d, h, s: sc.to_device([d], s), TypeError, "src is a list that NumPy cannot convert"),
    (lambda d, h, s: sc.to_device(h, s, mr=3), TypeError, "mr is a int"),
    (lambda d, h, s: sc.copy_rows(d, h, s, src_index=[1, None]), TypeError, r"\[1\] is missing"),
    (lambda d, h, s: sc.copy(None, h, s), TypeError, "dst is a NoneType"),
    (lambda d, h, s: sc.to_device("text", s), TypeError, "src is a str"),
    (lambda d, h, s: sc.copy(d, h, "stream"), TypeError, "stream is a str"),
    (lambda d, h, s: sc.copy(d, h, h), TypeError, "stream is a numpy.ndarray"),
    (lambda d, h, s: sc.copy(d, h, True), TypeError, "stream"),
    (lambda d, h, s: sc.copy(d, h, -1), ValueError, "stream"),
    (lambda d, h, s: sc.copy(d, h, 4096), ValueError, "no stream handle"),
    (
        lambda d, h, s: sc.copy(d, h, SimpleNamespace(__cuda_stream__=(1, 0))),
        ValueError,
        "version 1",
    ),
    (lambda d, h, s: sc.copy(d, h, SimpleNamespace(__cuda_stream__=int)), TypeError, "must give"),
    (lambda d, h, s: sc.copy(d, h, s, read="later"), ValueError, "read is 'later'; use one of"),
    (lambda d, h, s: sc.copy(d, h, s, wait_producer="no"), TypeError, "wait_producer"),
    (lambda d, h, s: sc.copy(d, h, s, "now"), TypeError, "at most 3 positional"),
    (lambda d, h, s: sc.copy(d, h, s, stream=s), TypeError, "two values"),
    (lambda d, h, s: sc.copy(d, h, strem=s), TypeError, "strem"),
    (lambda d, h, s: sc.copy(d), TypeError, "'src'"),
    (lambda d, h, s: sc.explain(d, h[:1], s), ValueError, "1 bytes"),
    (lambda d, h, s: sc.memcpy_async(d.ptr, 0, 64, s), ValueError, "src is a null address"),
    (lambda d, h, s: sc.memcpy_async(d.ptr, d.ptr + 8, 16, s), ValueError, "overlap"),
    (lambda d, h, s: sc.memcpy_async(d.ptr, d.ptr, -1, s), ValueError, "nbytes"),
    (lambda d, h, s: sc.memcpy_async(d, h, 64, s), TypeError, "dst_ptr"),
    (lambda d, h, s: sc.device_empty(-1), ValueError, "shape"),
    (lambda d, h, s: sc.device_empty(1.5), TypeError, "shape"),
    (lambda d, h, s: sc.device_empty(1, object), TypeError, "objects"),
    (lambda d, h, s: sc.pinned_empty(1, "float7"), TypeError, "dtype is 'float7'"),
    (lambda d, h, s: sc.pinned_empty(2**60), MemoryError, f"{2**60} bytes of pinned"),
    (lambda d, h, s: sc.device_empty(2**60, stream=s), MemoryError, "bytes of device"),
    (lambda d, h, s: sc.Stream(99), ValueError, "device 99 does not exist"),
    (lambda d, h, s: sc.DeviceArray(), TypeError, "cannot create"),
    (lambda d, h, s: np.asarray(d), TypeError, "to_host"),
    (lambda d, h, s: sc.copy_batch([d], [], s), ValueError, "dsts has 1 pieces but srcs has 0"),
    (lambda d, h, s: sc.copy_batch(d, h, s), TypeError, "dsts is .*; pass a list"),
    (lambda d, h, s: sc.copy_batch([d, h[:2]], [U32, b"a"], s), ValueError, r"srcs\[1\] has 1 by"),
    (lambda d, h, s: sc.copy_batch([d, d], [h, h], s), ValueError, r"dsts\[0\] and dsts\[1\] ov"),
    (lambda d, h, s: sc.copy_batch([d, h], [U32, d], s), ValueError, r"srcs\[1\] overlaps dsts\[0"),
    (lambda d, h, s: sc.copy_batch([d, b""], [h, b""], s), ValueError, r"dsts\[1\] is read-only"),
    (lambda d, h, s: sc.copy_batch([d], [h], s, use_kernel=1), TypeError, "use_kernel"),
    (lambda d, h, s: sc.to_device_batch([h, {}], s), TypeError, r"srcs\[1\] is a dict"),
    (lambda d, h, s: sc.copy_pointers([d.ptr], [1, 2], 8, s), ValueError, "src_ptrs has 2"),
    (
        lambda d, h, s: sc.copy_pointers([d.ptr], [0], [8], s),
        ValueError,
        r"src_ptrs\[0\] is a null",
    ),
    (lambda d, h, s: sc.copy_pointers([d.ptr], [8], [-8], s), ValueError, r"sizes\[0\] is -8"),
    (lambda d, h, s: sc.copy_pointers([1.0], [8], [8], s), TypeError, "dst_ptrs has float64"),
    (lambda d, h, s: sc.copy_pointers(d, [8], [8], s), TypeError, "dst_ptrs must be integers"),
    (lambda d, h, s: sc.copy_rows(d, h[:2], s, dst_index=[0, 64]), IndexError, r"index\[1\] is 64"),
    (lambda d, h, s: sc.copy_rows(d, h[:2], s, dst_index=[0, -1]), IndexError, r"\[1\] is -1"),
    (lambda d, h, s: sc.copy_rows(d, h[:1], s, dst_index=[2**70]), IndexError, r"dst_index\[0\]"),
    (lambda d, h, s: sc.copy_rows(d, h[:2], s, dst_index=[5, 5]), ValueError, "are both 5"),
    (lambda d, h, s: sc.copy_rows(d, h, s, src_index=[1]), ValueError, "64 rows but src_index"),
    (lambda d, h, s: sc.copy_rows(d, h, s, src_index=[True]), TypeError, "src_index has bool"),
    (lambda d, h, s: sc.copy_rows(d, h, s, src_index=np.ones(64)), TypeError, "pass integers"),
    (lambda d, h, s: sc.copy_rows(d, h, s, src_index=[[1]]), ValueError, "one axis"),
    (lambda d, h, s: sc.copy_rows(d, h.reshape(8, 8), s), ValueError, "a row of src"),
    (lambda d, h, s: sc.copy_rows(d, h, s, axis=1), ValueError, r"axis is 1 but dst has .*\(64,\)"),
    (lambda d, h, s: sc.copy_rows([d], [h], s, axis=-3), IndexError, "counting its layers"),
    (lambda d, h, s: sc.copy_rows(d, h, s, axis="0"), TypeError, "axis has '0'"),
    (lambda d, h, s: sc.copy_rows([d], [h, h], s, axis=1), ValueError, "1 layers but src has 2"),
    (lambda d, h, s: sc.copy_rows([d], [h, h[1:]], s), ValueError, r"src\[1\] has shape \(63,\)"),
    (
        lambda d, h, s: sc.copy_rows([d], [h, h.view("i1")], s),
        TypeError,
        r"src\[1\] has dtype int8",
    ),
    (
        lambda d, h, s: sc.copy_rows([d, d], [h, h], s, axis=1),
        ValueError,
        r"dst\[1\] .* share memory",
    ),
    (
        lambda d, h, s: sc.copy_rows([d], [h], s, axis=1, wait_producer=0),
        TypeError,
        "wait_producer",
    ),
    (lambda d, h, s: sc.register(d), ValueError, "buffer is in device memory"),
    (lambda d, h, s: sc.register([1]), TypeError, "buffer is a list"),
    (lambda d, h, s: sc.copy_rows(d, np.uint8(1), s), ValueError, "no rows"),
    (
        lambda d, h, s: sc.copy_rows(d, d, s, dst_index=[0, 1], src_index=[1, 2]),
        ValueError,
        "row 1 of src overlaps row 1 of dst",
    ),
]


@pytest.mark.parametrize(("call", "error", "text"), CASES, ids=[case[2] for case in CASES])
def test_bad_input_raises_and_changes_nothing(call, error, text, stream):
    device, host = device_filled(64, 1, stream), pinned_filled(64, 2)
    references = sys.getrefcount(host)
    with stall(stream):
        with pytest.raises(error, match=text):
            call(device, host, stream)
        assert sys.getrefcount(host) == references
    assert (values_in(device), set(host.tolist())) == ({1}, {2})


def test_a_range_that_runs_off_device_memory_is_refused(stream):
    device = sc.device_empty(64, stream=stream)
    with pytest.raises(ValueError, match="its allocation ends after"):
        sc.explain(Foreign(device.ptr, (2**45,)), np.broadcast_to(np.uint8(0), 2**45), stream)


def test_a_refused_buffer_is_free_at_once(stream):
    data = bytearray(3)
    with pytest.raises(ValueError, match="3 bytes"):
        sc.copy(sc.device_empty(4), data, stream)
    data.clear()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"STREAMCOPY_DRIVER": "libmissing.so"}, "500 CUDA_ERROR_NOT_FOUND dlopen no CUDA driver"),
        ({"STREAMCOPY_SIM_DEVICES": 0}, "100 CUDA_ERROR_NO_DEVICE cuInit no usable CUDA device"),
        ({"STREAMCOPY_SIM_VERSION": 11080}, "801 CUDA_ERROR_NOT_SUPPORTED cuGetProcAddress"),
    ],
)
def test_no_driver_or_device_is_a_clear_error(variables, expected):
    code = """
        assert sc.stats().pending == 0
        try:
            sc.to_device(b"a")
        except sc.CudaError as error:
            print(error.code, error.name, error.call, error)
    """
    printed = run_script(code, **{"STREAMCOPY_DRIVER": "sim", **variables})
    assert printed.startswith(expected)
    assert printed.endswith("set STREAMCOPY_DRIVER=sim")


def test_a_cuda_error_can_cross_to_another_process():
    error = pickle.loads(pickle.dumps(sc.CudaError("text", 1, "NAME", "call")))
    assert (str(error), error.code, error.name, error.call) == ("text", 1, "NAME", "call")
