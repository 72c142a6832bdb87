"""`streamcopy demo`."""

import argparse
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

import streamcopy as sc
from streamcopy import _bench, _system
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


def _show_safety(stream: sc.Stream) -> None:
    uploads = {}
    with stall(stream):
        uploads["pinned source dropped, and new pinned memory filled"] = sc.to_device(
            _pinned(7), stream
        )
        reuser = _pinned(9)
        pageable = np.full(NBYTES, 7, np.uint8)
        uploads["pageable source overwritten after the call"] = sc.to_device(pageable, stream)
        pageable[:] = 9
        pinned = _pinned(7)
        uploads['pinned source overwritten after read="now"'] = sc.to_device(
            pinned, stream, read="now"
        )
        pinned[:] = reuser
    print("\nUploads queued behind a stalled stream, none of which waited for it:")
    for name, device in uploads.items():
        if not (sc.to_host(device, stream) == 7).all():
            raise SystemExit(f"streamcopy: wrong bytes arrived ({name})")
        print(f"  ok  {name}")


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
    sc.warm_up()
    stream = sc.Stream()
    _show_safety(stream)
    _show_routes(stream)
    if not _system.driver().simulated:
        print()
        print(_bench.report(_bench.beside_plain_call(), rounds=3))
