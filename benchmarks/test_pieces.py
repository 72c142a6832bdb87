"""Thousands of small pieces."""

import dataclasses
import statistics
from functools import partial

import numpy as np
import pytest

import streamcopy as sc
from contenders import peer, peers
from shuffles import DIRECTIONS, Shuffle
from streamcopy import _settings, _system
from streamcopy._bench.headline import KIB, MIB, bare_copy
from streamcopy._bench.method import BEST_PEER, LIMIT, OURS, Target, Trial, Workload, random_bytes
from streamcopy._bench.peers import Ours

SIMULATED = _system.driver().simulated
COUNT = 200 if SIMULATED else 10_000


@pytest.mark.parametrize(
    ("form", "direction"),
    [*(("pointers", each) for each in DIRECTIONS), ("rows", "upload"), ("rows", "download")],
)
def test_against_the_link_and_the_batch_call(form, direction, race):
    job = Shuffle(direction, COUNT, 4 * KIB)
    trials = {
        OURS: getattr(job, form)(),
        "batch call": job.pointers(use_kernel=False),
        LIMIT: bare_copy(job.ours, job.new_dst(), job.src, job.data),
    }
    target = Target("batch call", 150) if direction == "device" else Target(LIMIT, 0.75)
    race(job.workload(f"copy_{form}", trials, target))


def test_device_rows_against_pytorch(race):
    library, job = peer("PyTorch"), Shuffle("device", COUNT, 4 * KIB)
    src, dst = (library.array(each.view("f4")) for each in (job.data, np.zeros_like(job.data)))
    to, of = library.array(job.to), library.array(job.of)
    theirs = library.trial(
        lambda: dst.index_copy_(0, to, src.index_select(0, of)),
        job.expected,
        dst.view(library.torch.uint8),
    )
    trials = {OURS: job.rows(job.ours.array), "PyTorch": theirs}
    race(job.workload("copy_rows", trials, Target("PyTorch", 1.5)))


def test_to_device_batch(race):
    data, ours = random_bytes(1000 * 4 * KIB).reshape(1000, -1), Ours()
    arrays = [row.copy() for row in data]
    calls = {ours: partial(sc.to_device_batch, arrays, ours.stream)}
    for library in peers()[0]:
        uploads = [library.to_device(each) for each in arrays]
        calls[library] = lambda uploads=uploads: [upload() for upload in uploads]
    trials = {
        library.name: dataclasses.replace(
            library.trial(call, data), fetch=lambda result: np.stack([*map(sc.to_host, result)])
        )
        for library, call in calls.items()
    }
    race(
        Workload("to_device_batch, 1000 x 4 KiB", data.nbytes, lambda: trials, Target(BEST_PEER, 8))
    )


without_the_batch_call = partial(_settings.overridden, {"use_batch": 0})
SHAPES = [
    (count, nbytes)
    for count in ((1, 16) if SIMULATED else (1, 2, 3, 4, 8, 16, 128, 1000, 10_000, 100_000))
    for nbytes in (64, 4 * KIB, 32 * KIB, 256 * KIB, 2 * MIB, 16 * MIB)
    if count * nbytes <= (MIB if SIMULATED else 256 * MIB)
]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("count", "nbytes"), SHAPES)
def test_the_default_route_against_the_best(count, nbytes, direction, race):
    job = Shuffle(direction, count, nbytes)
    trials = {
        OURS: job.pointers(),
        "kernel": job.pointers(use_kernel=True),
        "batch call": job.pointers(use_kernel=False),
        "loop": dataclasses.replace(job.pointers(use_kernel=False), scope=without_the_batch_call),
    }
    workload = job.workload(f"route {job.default_route()}", trials, Target(BEST_PEER, 1 / 1.1))
    race(workload._replace(round_seconds=0.003))


@pytest.mark.parametrize("use_kernel", [True, False])
def test_a_matrix_product_beside_the_copies(use_kernel, note):
    library = peer("PyTorch")
    torch, copies = library.torch, Shuffle("upload", COUNT, 4 * KIB).pointers(use_kernel)
    matrix = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
    torch.cuda.synchronize()
    calls, _ = copies.prepare(0.01)
    alone_s, beside_s = copies.run(calls), []

    def products_ms(beside: Trial | None) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with library.scope():
            start.record()
            for _ in range(100):
                matrix @ matrix
            stop.record()
        while beside and not stop.query():
            beside_s.append(beside.run(1))
        stop.synchronize()
        return start.elapsed_time(stop)

    slowdown = statistics.median(products_ms(copies) / products_ms(None) for _ in range(5))
    note(
        f"With {use_kernel=}, matrix products take {slowdown:.2f}x as long beside uploads. An "
        f"upload takes {statistics.median(beside_s) * 1e3:.2f} ms, or {alone_s * 1e3:.2f} ms alone."
    )
