"""Uploads on another library's stream, after 15 ms of idleness and one call that is not timed."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import streamcopy as sc
from contenders import peer, without_the_batch_call
from streamcopy._system import format_size
from streamcopy._tools.bench.headline import KIB, MIB, bare_copy, pinned_copy, to_device_trials
from streamcopy._tools.bench.method import LIMIT, OURS, random_bytes
from streamcopy._tools.bench.peers import Ours
from targets import Benchmark, Target


def after_idleness(name, nbytes, trials, target, calls):
    def pause_before(trial):
        return replace(trial, before=lambda: (time.sleep(0.015), trial.call(), trial.drain()))

    trials = {way: pause_before(each) for way, each in trials.items()}
    return Benchmark(f"{name}, after idleness", nbytes, trials.copy, target, calls=calls)


def ours_on(library):
    ours = Ours()
    ours.stream = library.stream
    return ours


@pytest.mark.parametrize(
    ("function", "nbytes", "calls", "target"),
    [
        ("to_device", 16 * MIB, 8, Target("pin_memory()", 1.1)),
        ("copy", 16 * MIB, 8, Target(LIMIT, 0.85)),
        ("to_device", 256 * MIB, 1, Target(LIMIT, 0.9)),
    ],
)
def test_large_uploads(function, nbytes, calls, target, race):
    ours = ours_on(pytorch := peer("PyTorch"))
    trials = to_device_trials(ours, [pytorch], nbytes)
    if function == "copy":
        data = trials[OURS].expected
        device = ours.array(np.zeros_like(data))
        trials[OURS] = ours.trial(ours.upload(device, data), data, device)
    name = f"{function}, {calls} x {format_size(nbytes)}"
    race(after_idleness(name, nbytes, trials, target, calls))


@pytest.mark.parametrize(
    ("into", "other", "factor"),
    [("our array", "RMM", 1), ("a tensor", "PyTorch", 1), ("an array that CuPy took", "RMM", 0.8)],
)
def test_small_pinned_uploads(into, other, factor, race):
    """The limit is `memcpy_async`, which makes the driver's call and holds nothing."""
    data, theirs = pinned_copy(random_bytes(4 * KIB)), peer(other)
    ours = theirs if into == "a tensor" else ours_on(peer("CuPy"))
    mine, its = (each.array(np.zeros_like(data)) for each in (ours, theirs))
    if "CuPy" in into:
        peer("CuPy").cupy.asarray(mine)
    trials = {
        OURS: ours.trial(partial(sc.copy, mine, data, ours.stream), data, mine),
        other: theirs.trial(theirs.upload(its, data), data, its),
    }
    trials["use_batch off"] = replace(trials[OURS], scope=without_the_batch_call)
    trials[LIMIT] = bare_copy(ours_on(ours), sc.to_device(~data), data, data)
    name = f"copy, 4 KiB pinned into {into}"
    race(after_idleness(name, data.nbytes, trials, Target(other, factor), 200))
