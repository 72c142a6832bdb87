"""`streamcopy.rmm` and `mr=`. RMM imports without a GPU but cannot allocate, so on the simulator a
stand-in plays `DeviceBuffer`."""

import array
import copy
import importlib
import inspect
import pickle
import weakref

import numpy as np
import pytest

import streamcopy as sc
from streamcopy import _system
from streamcopy.testing import capture, stall
from support.basics import MIB, eventually, let_releases_run, pinned_filled, random_bytes, values_in
from support.memory import Foreign

rmm = pytest.importorskip("rmm", reason="needs RMM")
theirs = pytest.importorskip("rmm.pylibrmm.device_buffer", reason="needs RMM")
ours = sc.rmm
FUNCTIONS = ["to_device", "copy_host_to_ptr", "copy_ptr_to_host", "copy_device_to_ptr"]
METHODS = ["copy_from_host", "copy_to_host", "copy_from_device", "tobytes"]


class StandInBuffer:
    def __new__(cls, *, size, stream, mr=None):
        self = super().__new__(cls)
        self.memory = sc.device_empty(size, stream=stream)
        self.ptr, self.size = self.memory.ptr, size
        self.__cuda_array_interface__ = Foreign(self.ptr, (size,)).__cuda_array_interface__
        return self

    def __copy__(self):
        return self.copy()


@pytest.fixture(scope="module", autouse=True)
def _device_buffer():
    with pytest.MonkeyPatch.context() as patch:
        if _system.driver().simulated:
            patch.setattr(rmm, "DeviceBuffer", StandInBuffer)
            patch.setattr(rmm.mr, "get_current_device_resource", lambda: None)
        importlib.reload(ours)
        yield
    importlib.reload(ours)


@pytest.fixture
def rmm_stream(stream):
    return ours.Stream(stream)


@pytest.mark.parametrize("name", FUNCTIONS + METHODS)
def test_the_signatures_are_rmms(name):
    def described(function):
        parameters = list(inspect.signature(function).parameters.values())
        return [(each.name, each.kind, each.default) for each in parameters[name in METHODS :]]

    original = getattr(theirs.DeviceBuffer if name in METHODS else theirs, name)
    assert described(getattr(ours, name)) == described(original) == described(in_our_class(name))


def error_from(function, *arguments):
    with pytest.raises((TypeError, ValueError, BufferError, OverflowError)) as caught:
        function(*arguments)
    return caught.type


BAD_BUFFERS = [
    None,
    3,
    "text",
    [1],
    np.zeros(2, "f4"),
    np.zeros(2, "i1"),
    np.zeros((2, 2), "u1"),
    np.zeros(4, "u1")[::2],
    memoryview(bytearray(4))[::2],
    array.array("h", [1]),
]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[("to_device", [each]) for each in BAD_BUFFERS],
        *[("copy_host_to_ptr", [each, 4096]) for each in BAD_BUFFERS],
        *[("copy_ptr_to_host", [4096, each]) for each in BAD_BUFFERS],
        ("copy_ptr_to_host", [4096, b"read-only"]),
        ("copy_ptr_to_host", [4096, np.frombuffer(b"read-only", "u1")]),
        ("to_device", [b"a", None]),
        ("to_device", [b"a", 0]),
        ("copy_host_to_ptr", [b"a", -1]),
        ("copy_device_to_ptr", [4096, "8192", 1]),
        ("copy_device_to_ptr", [4096, 8192, -1]),
    ],
)
def test_bad_arguments_raise_what_rmm_raises(name, arguments):
    expected = error_from(getattr(theirs, name), *arguments)
    assert error_from(getattr(ours, name), *arguments) is expected


def exercise(find, data, stream):
    """Uses every function, and returns all that a caller could see."""
    half = len(data) // 2
    buffer, second = (find("to_device")(each, stream) for each in (data, bytes(len(data))))
    seen = [find("tobytes")(buffer)] if stream.is_default() else []
    steps = [
        lambda: find("copy_from_host")(second, data[half:], stream),
        lambda: find("copy_from_device")(second, find("to_device")(data[:1], stream), stream),
        lambda: find("copy_host_to_ptr")(data[:half], second.ptr, stream),
        lambda: find("copy_device_to_ptr")(buffer.ptr, second.ptr, len(data), stream),
    ]
    for step in steps:
        seen.append(step())
        roomy, exact = bytearray(len(data) + 2), bytearray(len(data))
        assert find("copy_to_host")(second, roomy, stream) is roomy
        find("copy_ptr_to_host")(second.ptr, exact, stream)
        fresh = find("copy_to_host")(second, None, stream)
        sc.keep_alive(stream).wait()
        seen += [bytes(roomy), bytes(exact), fresh.tobytes()]
    too_long = find("to_device")(data + b"x", stream)
    for name, wrong in [
        ("copy_from_host", data + b"x"),
        ("copy_from_device", too_long),
        ("copy_from_device", data),
        ("copy_from_device", Foreign(buffer.ptr, (1, 1))),
        ("copy_from_device", Foreign(buffer.ptr, (2,), strides=(2,))),
    ]:
        seen.append(error_from(find(name), buffer, wrong, stream))
    return [*seen, error_from(find("copy_to_host"), too_long, bytearray(len(data)), stream)]


def in_streamcopy(name):
    return getattr(ours, name)


def in_our_class(name):
    return getattr(ours.DeviceBuffer, name, None) or getattr(ours, name)


@pytest.mark.parametrize("find", [in_streamcopy, in_our_class])
def test_shorter_sources_fill_a_prefix(find):
    steps = [b"cd\0\0", b"ad\0\0", b"ab\0\0", b"abcd"]
    expected = [item for now in steps for item in (None, now + b"\0\0", now, now)]
    seen = exercise(find, b"abcd", ours.DEFAULT_STREAM)
    assert seen == [b"abcd", *expected, *[ValueError] * 6]


@pytest.mark.gpu
@pytest.mark.parametrize("default", [True, False])
@pytest.mark.parametrize("nbytes", [2, 4096, 9 * MIB + 1])
def test_rmm_and_streamcopy_agree(nbytes, default, rmm_stream):
    def in_rmm(name):
        return getattr(theirs.DeviceBuffer if name in METHODS else theirs, name)

    data, stream = random_bytes(nbytes).tobytes(), ours.DEFAULT_STREAM if default else rmm_stream
    expected = exercise(in_rmm, data, stream)
    assert exercise(in_streamcopy, data, stream) == exercise(in_our_class, data, stream) == expected
    assert type(ours.to_device(data)) is rmm.DeviceBuffer


def test_our_class_and_rmms_stand_for_each_other():
    class Derived(ours.DeviceBuffer):
        pass

    assert isinstance(ours.DeviceBuffer(size=1), rmm.DeviceBuffer)
    assert isinstance(ours.to_device(b"a"), ours.DeviceBuffer)
    assert isinstance(Derived(size=1), Derived)
    assert not isinstance(ours.to_device(b"a"), Derived)
    assert not isinstance(b"a", ours.DeviceBuffer)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_buffer_is_copied_and_pickled_after_its_streams_work(clone, rmm_stream):
    ours.to_device(bytes(3), rmm_stream)
    with stall(rmm_stream):
        buffer = ours.DeviceBuffer.to_device(b"abc", rmm_stream)
    twin = clone(buffer)
    buffer.copy_from_host(b"xyz", rmm_stream)
    assert (type(twin), bytes(twin), bytes(buffer)) == (ours.DeviceBuffer, b"abc", b"xyz")


def test_the_constructor_has_read_pageable_memory_on_return(rmm_stream):
    source = np.full(64, 7, "u1")
    spare = ours.DeviceBuffer(size=64, stream=rmm_stream)
    with stall(rmm_stream):
        buffer = ours.DeviceBuffer(ptr=source.ctypes.data, size=64, stream=rmm_stream)
        source[:] = 9
    assert (bytes(buffer), spare.size) == (b"\7" * 64, 64)


@pytest.mark.gpu
def test_the_rest_of_rmms_methods_work():
    buffer = ours.DeviceBuffer.to_device(b"abcd")
    buffer.reserve(1024)
    buffer.resize(2)
    buffer.prefetch()
    assert (len(buffer), buffer.nbytes, buffer.capacity(), bytes(buffer)) == (2, 2, 1024, b"ab")


@pytest.mark.parametrize(
    ("name", "arguments", "text"),
    [
        ("to_device", [b"a", None], "stream argument cannot be None"),
        ("to_device", [b"a", 0], "Argument 'stream' has incorrect type"),
        ("to_device", [None], "Argument 'b' has incorrect type"),
        ("to_device", ["text"], "a bytes-like object is required, not 'str'"),
        ("to_device", [np.zeros(2, "f4")], "Buffer dtype mismatch"),
        ("to_device", [np.zeros((2, 2), "u1")], "wrong number of dimensions .expected 1, got 2"),
        ("to_device", [np.zeros(4, "u1")[::2]], "not C-contiguous"),
        ("tobytes", [None], "stream argument cannot be None"),
        ("copy_to_host", [bytearray(1)], "`ary` is too small. Need space for 2 bytes"),
        ("copy_from_host", [b"abc"], "`ary` is too large. Need space for 3 bytes"),
        ("copy_from_device", [b"a"], "Expected object to support `__cuda_array_interface__`"),
        ("copy_from_device", [Foreign(4096, (1, 1))], "Only 1-D contiguous arrays are supported"),
    ],
)
def test_errors_say_what_rmms_say(name, arguments, text):
    for kind in [ours.DeviceBuffer] + [theirs.DeviceBuffer] * (not _system.driver().simulated):
        with pytest.raises((TypeError, ValueError), match=text):
            getattr(kind(size=2), name)(*arguments)


def test_empty_buffers_work():
    assert ours.tobytes(ours.to_device(b"")) == b""


def test_a_dropped_pinned_source_is_safe_and_nothing_waits(rmm_stream):
    buffer = ours.to_device(bytes(64), rmm_stream)
    with stall(rmm_stream):
        ours.copy_from_host(buffer, pinned_filled(64, 7), rmm_stream)
        let_releases_run()
        reusers = [pinned_filled(64, 9) for _ in range(8)]
    assert (ours.tobytes(buffer, rmm_stream), len(reusers)) == (b"\7" * 64, 8)


@pytest.mark.gpu
def test_a_dropped_result_is_not_reused_under_its_copy(rmm_stream, other):
    before = rmm.mr.get_current_device_resource()
    pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), MIB, MIB)
    rmm.mr.set_current_device_resource(pool)
    try:
        with stall(rmm_stream):
            address = ours.to_device(b"\7" * MIB, rmm_stream).ptr
            reuser = ours.to_device(b"\x09" * MIB, other)
        rmm_stream.synchronize()
        assert (reuser.ptr, ours.tobytes(reuser, other)) == (address, b"\x09" * MIB)
    finally:
        rmm.mr.set_current_device_resource(before)


@pytest.mark.simulator
def test_a_graph_holds_a_captured_result(rmm_stream):
    with capture(rmm_stream) as graph:
        watch = weakref.ref(ours.to_device(b"\7", rmm_stream))
    let_releases_run()
    assert watch() is not None
    graph.close()
    eventually(lambda: watch() is None)


def test_a_host_copy_on_the_default_stream_is_complete_on_return():
    source = pinned_filled(8 * MIB, 7)
    buffer = ours.to_device(source)
    source[-1] = 9
    ours.copy_to_host(buffer, source)
    assert source[-1] == 7


@pytest.fixture
def counted():
    """RMM's own statistics adaptor, over a resource that works on the simulator too."""
    if not _system.driver().simulated:
        return rmm.mr.StatisticsResourceAdaptor(rmm.mr.CudaAsyncMemoryResource())
    live = {}

    def allocate(nbytes, stream):
        memory = sc.device_empty(nbytes)
        live[memory.ptr] = memory
        return memory.ptr

    upstream = rmm.mr.CallbackMemoryResource(allocate, lambda ptr, *_: live.pop(ptr))
    return rmm.mr.StatisticsResourceAdaptor(upstream)


def test_a_resource_sees_our_allocations_and_frees(counted, stream):
    with stall(stream):
        arrays = [
            sc.to_device(b"\7" * 256, stream, mr=counted),
            *sc.to_device_batch([b"a", b"b"], stream, mr=counted),
        ]
        sc.device_empty(1024, stream=stream, mr=counted)
        let_releases_run()
        assert counted.allocation_counts.current_bytes == 256 + 512 + 1024
    assert [values_in(each) for each in arrays] == [{7}, {97}, {98}]
    del arrays
    eventually(lambda: counted.allocation_counts.current_bytes == 0)
    assert counted.allocation_counts.total_count == 3


def test_a_resource_works_under_capture(counted, stream):
    with capture(stream) as graph:
        device = sc.to_device(b"\7", stream, mr=counted)
    for _ in range(2):
        graph.launch()
        assert values_in(device) == {7}


RESOURCES = {
    "cuda": lambda: rmm.mr.CudaMemoryResource(),
    "async": lambda: rmm.mr.CudaAsyncMemoryResource(),
    "pool": lambda: rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 16 * MIB),
    "managed": lambda: rmm.mr.ManagedMemoryResource(),
    "pinned": lambda: rmm.mr.PinnedHostMemoryResource(),
}


@pytest.mark.gpu
@pytest.mark.parametrize("make", RESOURCES.values(), ids=RESOURCES)
def test_each_kind_of_resource_works(make, rmm_stream):
    data, resource = random_bytes(MIB + 1), make()
    device = sc.to_device(data, rmm_stream, mr=resource)
    buffer = rmm.DeviceBuffer(size=len(data), stream=rmm_stream, mr=resource)
    sc.copy_batch([buffer], [device], rmm_stream)
    assert np.array_equal(sc.to_host(buffer, rmm_stream), data)


def test_something_else_is_no_resource():
    with pytest.raises(TypeError, match="mr is a str"):
        sc.device_empty(1, mr="pool")
