"""streamcopy in place of each library's own call."""

import dataclasses
from functools import partial

import numpy as np
import pytest

import streamcopy as sc
from contenders import peer
from streamcopy._system import format_size
from streamcopy._tools.bench.headline import KIB, MIB, pinned_copy
from streamcopy._tools.bench.method import OURS, Target, Workload, random_bytes


@pytest.mark.parametrize("name", ["PyTorch", "CuPy"])
def test_a_small_copy_into_their_array(name, race):
    library, data = peer(name), pinned_copy(random_bytes(4 * KIB))
    ours, theirs = (library.array(np.zeros_like(data)) for _ in range(2))
    trials = {
        OURS: library.trial(partial(sc.copy, ours, data), data, ours),
        name: library.trial(library.upload(theirs, data), data, theirs),
    }
    race(Workload(f"copy, 4 KiB pinned into {name}", data.nbytes, lambda: trials, Target(name, 1)))


@pytest.mark.parametrize("default_stream", [False, True])
@pytest.mark.parametrize("nbytes", [64, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB])
def test_rmm_to_device(nbytes, default_stream, race):
    library, data = peer("RMM"), random_bytes(nbytes)
    stream = sc.rmm.DEFAULT_STREAM if default_stream else library.stream
    functions = {OURS: sc.rmm.to_device, "RMM": library.rmm.DeviceBuffer.to_device}
    trials = {
        name: dataclasses.replace(
            library.trial(partial(function, data, stream), data), drain=stream.synchronize
        )
        for name, function in functions.items()
    }
    name = f"rmm.to_device, {format_size(nbytes)}{', default stream' * default_stream}"
    race(Workload(name, nbytes, lambda: trials, Target("RMM", 4 if nbytes == 256 * MIB else 1)))
