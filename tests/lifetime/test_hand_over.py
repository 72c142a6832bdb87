"""Promise 8: a result can be handed over and forgotten."""

import gc
import threading
import weakref
from contextlib import nullcontext

import pytest

import streamcopy as sc
from streamcopy.testing import capture, stall
from support import consumers, driver
from support.basics import (
    MIB,
    device_filled,
    drain,
    eventually,
    let_releases_run,
    on_thread,
    pinned_filled,
    run_script,
    values_in,
)
from support.consumers import Closable, Taken

each_protocol = pytest.mark.parametrize("protocol", ["from_dlpack", "from_interface"])
each_size = pytest.mark.parametrize("nbytes", [64, 4 * MIB])


@pytest.fixture(params=consumers.ALL)
def library(request, monkeypatch):
    return request.param(monkeypatch)


@pytest.fixture(params=["side stream", "default stream"])
def current(request, library):
    with library.side_stream() if request.param == "side stream" else nullcontext():
        yield library.stream


@pytest.fixture(params=["Stream", "bare handle"])
def home(request, stream):
    if request.param == "Stream":
        yield stream
    else:
        yield (handle := driver.create_stream())
        driver.destroy_stream(handle)


def read(address, into, stream):
    """Another library's work, of which we know nothing."""
    sc.memcpy_async(into.ctypes.data, address, into.nbytes, stream)


def spoil_free_memory(nbytes, stream):
    let_releases_run()
    twos = pinned_filled(nbytes, 2)
    reusers = [sc.to_device(twos, stream) for _ in range(8)]
    let_releases_run()
    return reusers


@each_size
@each_protocol
def test_memory_is_not_reused_under_the_consumer(protocol, nbytes, home, library, current):
    result = pinned_filled(nbytes, 0)
    taken = getattr(library, protocol)(sc.to_device(pinned_filled(nbytes, 1), home))
    with stall(current):
        read(taken.address, result, current)
        del taken
        reusers = spoil_free_memory(nbytes, home)
    drain(current)
    assert (result.min(), result.max(), values_in(reusers[-1])) == (1, 1, {2})


@each_protocol
def test_the_consumer_reads_only_after_the_upload(protocol, home, library, current):
    if (type(library), protocol) == (consumers.CuPy, "from_interface"):
        pytest.skip("cupy.asarray blocks the host until the stall ends")
    result = pinned_filled(64, 0)
    with stall(home):
        taken = getattr(library, protocol)(sc.to_device(pinned_filled(64, 7), home))
        read(taken.address, result, current)
        with pytest.raises(TimeoutError):
            sc.keep_alive(current).wait(0.02)
    drain(current)
    assert result.tolist() == [7] * 64


@each_protocol
def test_our_later_write_follows_the_consumers_read(protocol, stream, library, current):
    array, result = device_filled(64, 1, stream), pinned_filled(64, 0)
    taken = getattr(library, protocol)(array)
    with stall(current):
        read(taken.address, result, current)
        with pytest.raises(TimeoutError):
            sc.copy(array, pinned_filled(64, 2), stream).wait(0.02)
    assert (values_in(array), result.tolist()) == ({2}, [1] * 64)


def test_a_dlpack_consumer_is_waited_for_only_until_its_deleter(stream, library, current):
    array, result = device_filled(64, 1, stream), pinned_filled(64, 0)
    first, second = library.from_dlpack(array), library.from_dlpack(array)
    del first
    with stall(current):
        read(second.address, result, current)
        del second
        with pytest.raises(TimeoutError):
            sc.copy(array, pinned_filled(64, 2), stream).wait(0.02)
    assert (values_in(array), result.tolist()) == ({2}, [1] * 64)
    with stall(current):  # Unrelated work.
        sc.copy(array, pinned_filled(64, 3), stream).wait(5)


def test_a_deleter_on_the_release_thread_leaves_the_event_to_the_next_call(stream, other):
    array, result = device_filled(64, 1, stream), pinned_filled(64, 0)
    taken, third = Taken(array.__dlpack__(stream=other.handle, max_version=(1, 0))), sc.Stream()
    watch, address = weakref.ref(taken), taken.address
    with stall(third):
        sc.keep_alive(third, taken)
        del taken
    with stall(other):
        read(address, result, other)
        eventually(lambda: watch() is None)
        let_releases_run()
        with pytest.raises(TimeoutError):
            sc.copy(array, pinned_filled(64, 2), stream).wait(0.02)
    assert (values_in(array), result.tolist()) == ({2}, [1] * 64)
    with stall(other):
        sc.copy(array, pinned_filled(64, 3), stream).wait(5)


@each_protocol
def test_the_memory_comes_back_with_no_further_call(protocol, stream, library, current, settled):
    before = sc.stats().device_in_use
    getattr(library, protocol)(sc.to_device(bytes(MIB), stream))
    eventually(lambda: sc.stats().device_in_use <= before)


def test_none_is_the_librarys_stream_while_that_captures(library):
    source = pinned_filled(64, 7)
    with library.graph() as replay:
        device = sc.to_device(source)
        assert sc.copy(sc.device_empty(64), device).captured
    source[:] = 9
    del source
    let_releases_run()
    reusers = [pinned_filled(64, 1) for _ in range(8)]
    replay()
    assert (values_in(device), reusers[0][0]) == ({9}, 1)


def test_none_is_not_the_librarys_stream_otherwise(library):
    with library.side_stream():
        assert "legacy" in sc.explain(sc.device_empty(1), b"a").reason


@each_size
def test_an_address_is_kept_for_work_on_the_arrays_own_stream(nbytes, home, other):
    array, result = device_filled(nbytes, 1, home), pinned_filled(nbytes, 0)
    with stall(home):
        read(array.ptr, result, home)
        del array
        reusers = spoil_free_memory(nbytes, other)
    drain(home)
    assert (result.min(), result.max(), values_in(reusers[-1])) == (1, 1, {2})


@each_size
def test_keep_alive_keeps_it_for_a_further_stream(nbytes, stream, other):
    array, result = device_filled(nbytes, 1, stream), pinned_filled(nbytes, 0)
    with stall(other):
        read(array.ptr, result, other)
        sc.keep_alive(other, array)
        del array
        reusers = spoil_free_memory(nbytes, stream)
    drain(other)
    assert (result.min(), result.max(), values_in(reusers[-1])) == (1, 1, {2})


@pytest.mark.parametrize("role", ["home", "consumer"])
def test_a_stream_may_be_closed_with_work_pending(role, stream, other, settled):
    theirs, result, before = Closable(), pinned_filled(64, 0), sc.stats().device_in_use
    array = device_filled(64, 1, theirs if role == "home" else stream)
    taken = Taken(array.__dlpack__(stream=theirs.ptr, max_version=(1, 0)))
    with stall(theirs):
        read(taken.address, result, theirs)
        finished = sc.keep_alive(theirs)
        theirs.close()
        del array, taken
        reusers = spoil_free_memory(64, other)
    finished.wait(20)
    assert result.tolist() == [1] * 64
    del reusers
    eventually(lambda: sc.trim() and sc.stats().device_in_use <= before)


def test_an_array_whose_stream_was_closed_still_works():
    theirs = Closable()
    array = sc.to_device(pinned_filled(64, 7), theirs)
    theirs.close()
    assert (values_in(array), array.__cuda_array_interface__["stream"]) == ({7}, 1)


def test_an_unknown_consumers_next_hand_over_frees_the_last(stream, settled):
    theirs, before = driver.create_stream(), sc.stats().device_in_use
    for _ in range(50):
        sc.to_device(bytes(MIB), stream).__dlpack__(stream=theirs)
    eventually(lambda: sc.stats().device_in_use <= before + MIB)
    drain(theirs)
    eventually(lambda: sc.stats().device_in_use <= before)
    driver.destroy_stream(theirs)


def test_memory_for_a_stream_that_is_gone_is_kept_during_a_capture(stream, other, settled):
    theirs, device = driver.create_stream(), sc.device_empty(1, stream=other)
    before = sc.stats().device_in_use
    sc.device_empty(MIB, stream=stream).__dlpack__(stream=theirs)
    driver.destroy_stream(theirs)
    stream.synchronize()
    with capture(other) as graph:
        sc.copy(device, b"\7", other)
        assert on_thread(sc.trim)
        assert sc.stats().device_in_use >= before + MIB
    graph.launch()
    assert values_in(device) == {7}
    eventually(lambda: sc.trim() and sc.stats().device_in_use <= before)


@pytest.mark.simulator
def test_memory_for_streams_that_are_gone_stays_bounded(stream, settled):
    before = sc.stats().device_in_use
    for _ in range(20):
        theirs = driver.create_stream()
        sc.device_empty(64 * MIB, stream=stream).__dlpack__(stream=theirs)
        driver.destroy_stream(theirs)
        stream.synchronize()
        assert sc.stats().device_in_use <= before + 448 * MIB
    eventually(sc.trim)


@pytest.mark.parametrize(
    "export", ["array.ptr", "array.__dlpack__()", "array.__dlpack__(stream=2)"]
)
@pytest.mark.parametrize("on", ["shared", "sc.Stream()", "Closable()", "2"])
def test_threads_that_export_and_end_leave_nothing_while_the_main_thread_joins(export, on):
    code = f"""
        from support.consumers import Closable
        def request():
            array = sc.to_device(source, {on})
            {export}
        def serve():
            for _ in range(20):
                on_thread(request)
            eventually(lambda: sc._core.counters()[4] == 0)  # Unlike `stats`, it only looks.
        shared, source = sc.Stream(), pinned_filled(MIB, 1)
        on_thread(serve)
    """
    run_script(code)


def test_a_thread_that_only_exports_frees_what_it_drops(stream, other, settled):
    before = sc.stats().device_in_use
    arrays = [sc.to_device(bytes(MIB), stream) for _ in range(20)]
    dropped, checked = threading.Event(), threading.Event()

    def consume():
        while arrays:
            arrays.pop().__dlpack__(stream=other.handle)
        dropped.set()
        checked.wait(60)

    threading.Thread(target=consume).start()
    try:
        assert dropped.wait(20)
        eventually(lambda: sc.stats().device_in_use <= before)
    finally:
        checked.set()


class Holder:
    def __init__(self, stream):
        self.stream = stream
        self.array = sc.device_empty(64, stream=self)

    def __cuda_stream__(self):
        return self.stream.__cuda_stream__()


@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize("own", [False, True])
def test_a_stream_object_that_holds_an_array_made_on_it_is_collected(own, exposed, stream, settled):
    before, theirs = sc.stats().device_in_use, stream if own else Closable()
    holder = Holder(theirs)
    assert not exposed or holder.array.ptr != 0
    watch = weakref.ref(holder)
    del holder
    gc.collect()
    assert watch() is None
    assert not any(type(each) is Holder for each in gc.get_objects())
    eventually(lambda: sc.stats().device_in_use <= before)


def test_a_collected_array_is_still_kept_for_work_on_its_stream(other):
    theirs, result = Closable(), pinned_filled(64, 0)
    holder = Holder(theirs)
    sc.copy(holder.array, pinned_filled(64, 1))
    with stall(theirs):
        read(holder.array.ptr, result, theirs)
        del holder
        gc.collect()
        reusers = spoil_free_memory(64, other)
    drain(theirs)
    assert (result.tolist(), values_in(reusers[-1])) == ([1] * 64, {2})


def test_a_capsule_may_be_dropped_on_another_thread(stream, library, current, settled):
    before = sc.stats().device_in_use
    on_thread([library.from_dlpack(sc.to_device(bytes(MIB), stream))].clear)
    eventually(lambda: sc.stats().device_in_use <= before)
