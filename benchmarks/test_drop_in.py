"""streamcopy in place of each library's own call."""

import dataclasses
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import streamcopy as sc
from contenders import peer
from streamcopy._bench.headline import KIB, MIB, pinned_copy
from streamcopy._bench.method import OURS, Target, Trial, Workload, random_bytes
from streamcopy._system import format_size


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


def test_the_input_loop(race):
    torch = peer("PyTorch").torch
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "prefetch_input_loop.py")
    batches = torch.from_numpy(random_bytes(16 * 128 * 3 * 224 * 224)).view(16, 128, -1)
    weights = torch.ones(4096, 4096, dtype=torch.float16, device="cuda")

    def epoch(feed):
        sums = []
        for batch in feed():
            sums.append(batch.sum())
            weights @ weights
        return torch.stack(sums)

    def loader(**options):
        return torch.utils.data.DataLoader(batches, batch_size=None, **options)

    feeds = {
        OURS: lambda: example["as_tensors"](example["prefetch"](loader())),
        "pin_memory=True": lambda: (
            b.to("cuda", non_blocking=True) for b in loader(pin_memory=True)
        ),
    }
    expected = batches.sum(dim=(1, 2)).numpy()
    trials = {
        name: Trial(partial(epoch, feed), torch.cuda.synchronize, sc.to_host, expected)
        for name, feed in feeds.items()
    }
    race(Workload("input loop, 16 batches of 18 MiB", batches.numel(), lambda: trials))
