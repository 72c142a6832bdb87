"""The budget of a small call: its exact driver calls, heap allocations and locks."""

import json

import pytest

import streamcopy as sc
from streamcopy.testing import stall
from support import costs, simulator
from support.basics import build_library, device_filled, pinned_filled, run

pytestmark = pytest.mark.simulator

OUR_STREAM = "CtxGetCurrent StreamIsCapturing"
OTHER_STREAM = f"{OUR_STREAM} StreamGetId"
COPY = "MemcpyBatchAsync EventRecord"
WAIT_FOR_LEGACY_STREAM = f"StreamIsCapturing {OTHER_STREAM} EventRecord StreamWaitEvent"

BUDGETS = {  # Driver calls, allocations and locks.
    "pinned": (f"{OUR_STREAM} {COPY}", 0, 1),
    "pageable": (f"{OUR_STREAM} PointerGetAttributes {COPY}", 0, 3),
    "to_device": (f"{OUR_STREAM} {COPY}", 2, 4),
    "legacy stream": (f"{OTHER_STREAM} MemcpyAsync EventRecord", 0, 1),
    "another library's stream": (f"{OTHER_STREAM} {COPY}", 0, 1),
    "two of its streams in turn": (f"{OTHER_STREAM} {COPY}", 0, 1),
    "after DLPack": (f"{OUR_STREAM} {COPY}", 0, 1),
    "after the array interface": (f"{OUR_STREAM} {WAIT_FOR_LEGACY_STREAM} {COPY}", 0, 5),
    "after registrations have touched": (f"{OUR_STREAM} {COPY}", 0, 1),
    "prepared pair": (f"{OUR_STREAM} {COPY}", 0, 2),
    "prepared pieces": (f"{OUR_STREAM} LaunchKernel EventRecord", 0, 2),
    "prepared layers": (f"{OUR_STREAM} LaunchKernel EventRecord", 0, 5),
}


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    counter = build_library("counter", tmp_path_factory.mktemp("counter"))
    result = run("-m", "support.costs", LD_PRELOAD=counter)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", costs.CALLS)
def test_a_call_makes_exactly_these_driver_calls(name):
    assert costs.usual(costs.driver_calls, name) == BUDGETS[name][0]


@pytest.mark.parametrize("name", costs.CALLS)
def test_a_call_allocates_and_locks_exactly_this_often(name, counts):
    if counts["to_device"][0] == 0:
        pytest.skip("this build has a private copy of operator new, which cannot be counted")
    assert counts[name] == [*BUDGETS[name][1:], 0]  # And it checks no handle by a system call.


def test_an_array_that_another_stream_has_written_costs_one_wait(stream, other):
    array, source = device_filled(64, 1, stream), pinned_filled(64, 7)
    with stall(other):
        sc.copy(array, source, other)
        with simulator.logged() as log:
            sc.copy(array, source, stream)
    assert [name for name, _, _ in log if name != "piece"] == [
        "cuStreamWaitEvent",
        "cuMemcpyBatchAsync",
        "cuEventRecord",
    ]
