"""Which driver call is really made. A spy in front of the driver sees it, on a GPU too."""

import pytest

from streamcopy import _system
from support.basics import build_library, run_script

SCRIPT = """
    import contextlib
    created = sc.Stream()
    stream, nbytes = {stream}, {nbytes}
    source, device = pinned_filled(nbytes, 7), sc.device_empty(nbytes, stream=stream)
    address = device.ptr
    with capture(stream) if {capturing} else contextlib.nullcontext() as graph:
        plan = sc.explain(device, source, stream)
        sc.copy(device, source, stream)
        sc.memcpy_async(address, source.ctypes.data, nbytes, stream)
    if graph:
        graph.launch(stream)
    print("plan", plan.api, plan.prefer_overlap, flush=True)
    assert sc.to_host(device, stream).tobytes() == bytes([7]) * nbytes
"""
PLANS = {
    None: "none False",
    "plain": "memcpy_async False",
    "overlap": "memcpy_batch_async True",
    "batch": "memcpy_batch_async False",
}


@pytest.fixture(scope="module")
def expect(tmp_path_factory):
    spy = build_library("spy", tmp_path_factory.mktemp("spy"))

    def check(call, nbytes, stream="created", capturing=False, **variables):
        code = SCRIPT.format(stream=stream, nbytes=nbytes, capturing=capturing)
        target = _system.driver().library
        printed = run_script(code, STREAMCOPY_DRIVER=spy, SPY_TARGET=target, **variables)
        calls, _, rest = printed.partition("plan ")
        assert calls.splitlines() == ([f"{call} {nbytes}"] * 2 if call else [])
        assert rest.splitlines()[0] == PLANS[call]

    return check


@pytest.mark.parametrize(
    ("call", "nbytes", "stream"),
    [
        (None, 0, "created"),
        ("overlap", 1, "created"),
        ("overlap", 131072, "created"),
        ("batch", 131073, "created"),
        ("plain", 64, 0),
        ("plain", 131073, 1),
        ("overlap", 131072, 2),
        ("batch", 131073, 2),
    ],
)
def test_size_and_stream_pick_the_call(expect, call, nbytes, stream):
    expect(call, nbytes, stream)


def test_a_capturing_stream_takes_the_plain_call(expect):
    expect("plain", 64, capturing=True)


def test_the_batch_call_can_be_switched_off(expect):
    expect("plain", 64, STREAMCOPY_USE_BATCH="off")


def test_the_threshold_can_be_moved(expect):
    expect("batch", 1025, STREAMCOPY_OVERLAP_THRESHOLD="1KiB")


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("version", "call"), [(12040, "plain"), (12080, "overlap"), (13010, "overlap")]
)
def test_each_driver_version_gets_what_it_has(expect, version, call):
    expect(call, 64, STREAMCOPY_SIM_VERSION=version)


@pytest.mark.simulator
def test_explaining_loads_and_queues_nothing():
    code = """
        stream, host = sc.Stream(), sc.pinned_empty((64, 64))
        device, index = (sc.device_empty(*each, stream) for each in [((64, 64), "u1"), (64, "i8")])
        with simulator.logged() as log:
            print(sc.explain(device, host.T[::-1], stream).api)
            print(sc.explain_rows(device, host, stream, src_index=index).api)
            print(sc.explain_batch([device], [host], stream, use_kernel=True).api, end=" ")
        print(sorted(log.queued()))
    """
    assert run_script(code).split() == ["kernel"] * 3 + ["[]"]
