"""`streamcopy demo`."""

import argparse
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

import streamcopy as sc
from streamcopy import _system
from streamcopy._tools import bench
from streamcopy.testing import capture, stall

NBYTES = 4096


def _pinned(value: int, nbytes: int = NBYTES) -> NDArray[Any]:
    array = sc.pinned_empty(nbytes)
    array[:] = value
    return array


def _load_driver() -> None:
    try:
        _system.driver()
    except sc.CudaError:
        if os.environ.get("STREAMCOPY_DRIVER"):
            raise
        print("No GPU was found, so the demo runs on the simulator.")
        os.environ["STREAMCOPY_DRIVER"] = "sim"


def _check(name: str, passed: object) -> None:
    if not passed:
        raise SystemExit(f"streamcopy: wrong bytes arrived ({name})")
    print(f"  ok  {name}")


def _show_hazard(stream: sc.Stream) -> None:
    device, source = sc.device_empty(NBYTES, stream=stream), _pinned(7)
    with stall(stream):
        sc.memcpy_async(device.ptr, source.ctypes.data, NBYTES, stream)
        del source
        reuser = _pinned(9)
    print("\nA bare copy of sevens waits in a busy stream. Its source is dropped, and a new array")
    print(f"is filled with {reuser[0]}s. What arrives: {sc.to_host(device, stream)[:4]}")


def _show_safety(stream: sc.Stream) -> None:
    uploads = {}
    with stall(stream):
        uploads["pinned source dropped, and a new array filled"] = sc.to_device(_pinned(7), stream)
        reuser = _pinned(9)
        pageable = np.full(NBYTES, 7, np.uint8)
        uploads["pageable source overwritten after the call"] = sc.to_device(pageable, stream)
        pageable[:] = 9
        pinned = _pinned(7)
        uploads['pinned source overwritten after read="now"'] = sc.to_device(
            pinned, stream, read="now"
        )
        pinned[:] = reuser
    print("\nThe same with to_device. Sevens arrive, and no call waits for the stream:")
    for name, device in uploads.items():
        _check(name, (sc.to_host(device, stream) == 7).all())


def _show_calls(stream: sc.Stream) -> None:
    print("\nIn a program:")
    batches = [{"x": np.full(4, i), "name": f"batch {i}"} for i in range(3)]
    seen = [sc.to_host(batch["x"])[0] for batch in sc.prefetch(batches)]
    _check("prefetch: batches arrive on the GPU, in order", seen == [0, 1, 2])

    weights = sc.to_device_tree({"layer": [np.ones(4)]}, stream)
    snapshot = sc.to_host_async(weights)
    sc.copy(weights["layer"][0], np.zeros(4))
    _check(
        "to_host_async: a later step leaves the snapshot alone", snapshot.result()["layer"][0].all()
    )

    blocks = np.arange(4 * 8 * 16, dtype=np.float32).reshape(4, 8, 16)
    cache, pool = sc.to_device_batch(blocks, stream), np.empty((4, 2, 16), np.float32)
    with sc.register(pool):
        sc.copy_rows(pool, cache, src_index=[5, 2], axis=1)
    _check(
        "copy_rows: two blocks of every layer reach registered memory",
        (pool == blocks[:, [5, 2]]).all(),
    )

    source, device = _pinned(0), sc.device_empty(NBYTES, stream=stream)
    step, seen = sc.prepare(device, source), []
    for value in (1, 2):
        source[:] = value
        step.run(stream)
        seen.append(sc.to_host(device)[0])
    _check("prepare: each run copies the source's current values", seen == [1, 2])


def _show_kernels(stream: sc.Stream) -> None:
    table = sc.to_device(np.zeros((2, 16), np.float32), stream)
    sc.add_rows(table, np.ones((3, 16), np.float32), dst_index=[1, 0, 1])
    _check("add_rows: repeated rows add up", sc.to_host(table)[:, 0].tolist() == [1, 2])

    weights = bench.like_weights(1 << 20)
    with sc.stash(sc.to_device(weights, stream), compress=True) as kept:
        restored = sc.to_host(kept.restore().result())
        _check(
            f"stash: bfloat16 weights cross the link in {kept.host_nbytes / kept.nbytes:.0%} of "
            "their bytes, and come back exactly",
            restored.tobytes() == weights.tobytes(),
        )


def _show_routes(stream: sc.Stream) -> None:
    small, large = sc.device_empty(NBYTES, stream=stream), sc.device_empty(1 << 20, stream=stream)
    source = _pinned(0)
    plans = {
        "4 KiB pinned": sc.explain(small, source, stream),
        "1 MiB pinned": sc.explain(large, _pinned(0, 1 << 20), stream),
        "4 KiB pageable": sc.explain(small, bytes(NBYTES), stream),
        "legacy stream": sc.explain(small, source, 0),
    }
    with capture(stream):
        plans["capturing"] = sc.explain(small, source, stream)
    rows = [(name, *plan) for name, plan in plans.items()]
    print()
    print(tabulate(rows, ["upload", "call", "overlap flag", "staged", "why"]))


def run(_: argparse.Namespace) -> None:
    _load_driver()
    print(_system.describe_machine())
    has_kernels = sc.warm_up() is None
    stream = sc.Stream()
    _show_hazard(stream)
    _show_safety(stream)
    _show_calls(stream)
    if has_kernels:
        _show_kernels(stream)
    _show_routes(stream)
    if not _system.driver().simulated:
        print()
        workloads = bench.beside_plain_call() + [bench.restoring_a_stash(256 << 20)] * has_kernels
        print(bench.report(workloads, rounds=3))
