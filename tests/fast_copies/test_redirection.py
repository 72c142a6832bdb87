"""What `fast_copies` takes from a library's `cudaMemcpyAsync`. Two small libraries stand in for
PyTorch and CUDA's runtime, so this runs on the simulator too."""

import ctypes
import itertools
import threading
from pathlib import Path

import numpy as np
import pytest

import streamcopy as sc
from streamcopy import _core
from streamcopy._interop import torch_copies
from streamcopy._interop.torch_copies import fast_copies
from streamcopy.testing import capture, stall
from support import driver, simulator
from support.basics import (
    MIB,
    TESTS,
    build_library,
    device_filled,
    on_thread,
    pageable_filled,
    pinned_filled,
    random_bytes,
    run_script,
    stalled_until_blocked,
    values_in,
)

UP, DOWN, ON_DEVICE = 1, 2, 3
TAKEN, PASSED_ON = 0, 77
LINKS = {
    "writable": "-Wl,-z,norelro,-z,now",
    "read-only": "-Wl,-z,relro,-z,now",
    "no PLT": "-fno-plt",
}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return build_library("runtime", tmp_path_factory.mktemp("runtime"))


def build_user(folder, *options):
    path = build_library("runtime_user", folder, *options)
    return path.rename(path.with_name(f"user{next(_numbers)}.so"))


@pytest.fixture(scope="module")
def user(runtime, tmp_path_factory):
    return build_user(tmp_path_factory.mktemp("user"), runtime)


def address(array):
    return array.ptr if hasattr(array, "ptr") else array.ctypes.data


def load(path, monkeypatch):
    if "libtorch_cuda" in Path("/proc/self/maps").read_text():
        pytest.skip("one library is redirected in a process, so run this file without PyTorch")
    function = ctypes.CDLL(path).copy
    function.argtypes = [*[ctypes.c_size_t] * 3, ctypes.c_int, ctypes.c_size_t]
    monkeypatch.setattr(torch_copies, "LIBRARY", path.name)
    return lambda dst, src, kind, stream=0: function(
        address(dst), address(src), src.nbytes, kind, getattr(stream, "handle", stream)
    )


@pytest.fixture
def copy(user, monkeypatch):
    return load(user, monkeypatch)


def idle(nbytes, value=0):
    made = device_filled(nbytes, value)
    values_in(made)
    return made


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_large_pageable_copies_are_taken_however_the_library_was_linked(
    link, runtime, tmp_path, monkeypatch
):
    copy = load(build_user(tmp_path, runtime, link), monkeypatch)
    data, device, back = random_bytes(5 * MIB), idle(5 * MIB), pageable_filled(5 * MIB, 0)
    count, nbytes, _ = _core.copies_taken()
    with fast_copies():
        assert [copy(device, data, UP), copy(back, device, DOWN)] == [TAKEN, TAKEN]
    assert np.array_equal(back, data)
    assert _core.copies_taken()[:2] == (count + 2, nbytes + 10 * MIB)


def test_all_else_is_passed_on(copy):
    device, pinned, pageable = idle(4 * MIB), pinned_filled(4 * MIB, 1), pageable_filled(4 * MIB, 1)
    with fast_copies():
        results = [
            copy(device, pageable[: MIB - 1], UP),
            copy(pageable, idle(4 * MIB - 1), DOWN),
            copy(device, pinned, UP),
            copy(pinned, device, DOWN),
            copy(pageable, pinned, DOWN),
            copy(pinned, pageable, UP),
            copy(pageable, pageable_filled(4 * MIB, 2), UP),
            copy(idle(4 * MIB), device, ON_DEVICE),
        ]
    assert results == [PASSED_ON] * 8
    assert (values_in(device), values_in(pageable)) == ({0}, {1})


def test_a_captured_copy_is_passed_on_and_the_capture_stays_valid(copy, stream):
    device, pageable, pinned = idle(4 * MIB), pageable_filled(4 * MIB, 1), pinned_filled(4 * MIB, 2)
    later = idle(4 * MIB)
    with fast_copies(), capture(stream) as graph:
        assert copy(device, pageable, UP, stream) == PASSED_ON
        sc.copy(later, pinned, stream)
    graph.launch()
    assert (values_in(device, stream), values_in(later, stream)) == ({0}, {2})


def test_the_source_is_read_after_the_streams_earlier_work(copy, stream):
    """The driver waits for the stream too, and a program may rely on that."""
    device, earlier, source = idle(4 * MIB), idle(4 * MIB, 3), pageable_filled(4 * MIB, 1)
    with capture(stream) as graph:
        sc.copy(source, earlier, stream)
    with fast_copies(), stalled_until_blocked(stream):
        graph.launch()
        assert copy(device, source, UP, stream) == TAKEN
        assert sc.keep_alive(stream).wait(60) is None
    assert values_in(device) == {3}


def test_an_upload_that_the_driver_would_only_queue_does_not_wait(copy, stream):
    device = idle(MIB)
    with fast_copies(), stall(stream):
        assert copy(device, pageable_filled(MIB, 1), UP, stream) == PASSED_ON


def test_an_upload_is_complete_on_return(copy, stream, other):
    with fast_copies():
        for value in range(1, 6):
            device = idle(8 * MIB)
            assert copy(device, pageable_filled(8 * MIB, value), UP, stream) == TAKEN
            driver.call("cuStreamQuery", ctypes.c_void_p(stream.handle))
            assert values_in(device, other) == {value}


@pytest.mark.simulator
def test_after_a_failure_the_runtime_does_the_copy(copy):
    device, pageable = idle(4 * MIB), pageable_filled(4 * MIB, 1)
    results = set()
    with fast_copies():
        for skip in range(12):
            sc.keep_alive(0).wait(60)
            me = simulator.knob("this_thread")
            with simulator.knobs(fail_thread=me, fail_after=skip, fail_count=100):
                results.add(copy(device, pageable, UP))
    assert results == {PASSED_ON}


def test_without_a_driver_it_is_passed_on(user):
    code = f"""
        import ctypes
        from streamcopy._interop import torch_copies
        torch_copies.LIBRARY = {user.name!r}
        copy = ctypes.CDLL({str(user)!r}).copy
        with torch_copies.fast_copies():
            print(copy(*map(ctypes.c_size_t, (4096, 1 << 30, 1 << 24, 1, 0))))
    """
    assert run_script(code, STREAMCOPY_DRIVER="libmissing.so") == str(PASSED_ON)


def test_blocks_nest_and_cover_every_thread(copy):
    device, pageable = idle(MIB), pageable_filled(MIB, 1)

    def is_on():
        return on_thread(copy, device, pageable, UP) == TAKEN

    outer = fast_copies()
    with fast_copies() as inner:
        assert is_on()
    inner.close()
    assert is_on()
    outer.close()
    assert not is_on()


def test_it_may_be_switched_beside_a_thread_that_copies(runtime, tmp_path, monkeypatch):
    copy = load(build_user(tmp_path, runtime), monkeypatch)
    device, pageable, results = idle(MIB), pageable_filled(MIB, 1), []

    def work():
        while len(results) < 200 or len({*results}) < 2:
            results.append(copy(device, pageable, UP))

    (thread := threading.Thread(target=work, daemon=True)).start()
    for _ in range(20_000):
        with fast_copies():
            thread.join(0.001)
        thread.join(0.001)
        if not thread.is_alive():
            break
    assert {*results} == {TAKEN, PASSED_ON}


def test_a_library_with_its_own_runtime_gets_a_warning(tmp_path, monkeypatch):
    own = TESTS / "support" / "runtime.cpp", "-Wl,-Bsymbolic"
    copy = load(build_user(tmp_path, *own), monkeypatch)
    with pytest.warns(RuntimeWarning, match="linked in") as seen, fast_copies():
        assert copy(idle(MIB), pageable_filled(MIB, 1), UP) == PASSED_ON
    assert seen[0].filename == __file__


def test_the_profile_is_read_after_the_first_copy(user):
    code = f"""
        import ctypes
        from streamcopy._config import profiles
        from streamcopy._interop import torch_copies
        from support import driver
        torch_copies.LIBRARY = {user.name!r}
        copy = ctypes.CDLL({str(user)!r}).copy
        with driver.primary_context(), torch_copies.fast_copies():
            device = driver._make("cuMemAlloc", ctypes.c_size_t(MIB))
            print(profiles.outcome.startswith("not looked"), end=" ")
            host = np.ones(MIB, "u1")
            print(copy(*map(ctypes.c_size_t, (device, host.ctypes.data, MIB, 1, 0))), end=" ")
            eventually(lambda: not profiles.outcome.startswith("not looked"))
    """
    assert run_script(code) == "True 0"


@pytest.mark.parametrize("kind", [UP, DOWN])
@pytest.mark.parametrize("make", ["sc.pinned_empty(4096)", "sc.pinned_like(np.ones(4096, 'u1'))"])
def test_a_copy_holds_our_pinned_memory_without_fast_copies(make, kind, user):
    code = f"""
        import ctypes, sys
        from streamcopy._interop import torch_copies
        from streamcopy.testing import stall
        torch_copies.LIBRARY = {user.name!r}
        copy, sys.modules["torch.cuda"] = ctypes.CDLL({str(user)!r}).copy, sys
        stream, device, host = sc.Stream(), sc.device_empty(96), {make}
        start, others = host.ctypes.data, []

        def is_reused():
            others.extend({make} for _ in range(8))
            return start in [each.ctypes.data for each in others]

        with stall(stream):
            ends = [device.ptr, start + 4000][:: 1 if {kind} == 1 else -1]
            copy(*map(ctypes.c_size_t, (*ends, 96, {kind}, stream.handle)))
            del host
            print(is_reused())
        eventually(is_reused)
    """
    assert run_script(code) == "False"
