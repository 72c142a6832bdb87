"""Copies as a program makes them: one at a time, beside busy cores and beside kernels."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

import streamcopy as sc
from streamcopy._system import format_size
from streamcopy._tools.bench.headline import (
    KIB,
    MIB,
    bare_copy,
    pinned_copy,
    to_device_trials,
)
from streamcopy._tools.bench.method import (
    BEST_PEER,
    LIMIT,
    OURS,
    Target,
    Trial,
    Workload,
    random_bytes,
)
from streamcopy._tools.bench.peers import Library, Ours, PyTorch
from streamcopy._tools.bench.products import beside_products
from streamcopy._tools.bench.steps import beside_pytorch, single_uploads

DRIVER = "driver"
PACED_BYTES = 1_500_000
Trials = dict[str, Trial]


def _after(before: Callable[[], object], trials: Callable[[], Trials]) -> Trials:
    return {name: replace(each, before=before) for name, each in trials().items()}


def _beside_the_driver(ours: Ours, nbytes: int, upload: bool) -> Trials:
    """`copy`, and `cudaMemcpyAsync` on the same pageable memory."""
    data = random_bytes(nbytes)
    src = data if upload else ours.array(data)
    first, second = (ours.array(~data) if upload else ~data for _ in range(2))
    return {
        OURS: ours.trial(partial(sc.copy, first, src, ours.stream), data, first),
        DRIVER: bare_copy(ours, second, src, data, stream=0),
    }


def once_a_millisecond(ours: Ours) -> Trials:
    def paced(call: Callable[[], object]) -> None:
        call()
        time.sleep(0.001 - time.perf_counter() % 0.001)

    trials = _beside_the_driver(ours, PACED_BYTES, upload=True)
    return {name: replace(each, call=partial(paced, each.call)) for name, each in trials.items()}


@contextmanager
def _busy_cores() -> Iterator[None]:
    spin = "import os\np = os.getppid()\nprint()\nwhile os.getppid() == p: sum(range(10**6))"
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            child = subprocess.Popen([sys.executable, "-Suc", spin], stdout=subprocess.PIPE)
            stack.enter_context(child)
            stack.callback(child.kill)
            if child.stdout:
                child.stdout.readline()
        yield


def _to_host(ours: Ours, peer: PyTorch | None, nbytes: int) -> Trials:
    data = random_bytes(nbytes)
    device = ours.array(data)
    trials = {OURS: ours.trial(partial(sc.to_host, device), data)}
    if peer:
        download = partial(peer.array(data).to, "cpu", non_blocking=True)  # Into pinned memory.
        trials[peer.name] = peer.trial(download, data)
    return trials | {LIMIT: bare_copy(ours, pinned_copy(~data), device, data)}


def _shuffled_rows(ours: Ours, upload: bool, with_gaps: bool) -> Trials:
    count = 10_000
    data, random = random_bytes(count * 4 * KIB).reshape(count, -1), np.random.default_rng(0)
    host_rows = random.permutation((1 + with_gaps) * count)[:count]
    device_rows = random.permutation(count)
    host = pinned_copy(np.zeros(((1 + with_gaps) * count, 4 * KIB), np.uint8))
    device = ours.array(np.zeros_like(data) if upload else data[np.argsort(device_rows)])
    if upload:
        host[host_rows] = data
    dst, src = (device, host) if upload else (host, device)
    to, of = (device_rows, host_rows) if upload else (host_rows, device_rows)
    call = partial(sc.copy_rows, dst, src, ours.stream, dst_index=to, src_index=of)
    ends = ours.array(data), pinned_copy(data)
    return {
        OURS: Trial(call, ours.stream.synchronize, lambda _: sc.to_host(dst)[to], data),
        LIMIT: bare_copy(ours, ends[not upload], ends[upload], data),
    }


def _beside_products(ours: Ours, peer: PyTorch) -> Iterator[Workload]:
    for upload in (False, True):
        for with_gaps in (False, True):
            name = f"10,000 x 4 KiB {'up' if upload else 'down'}{', host gaps' * with_gaps}"
            copies = partial(_shuffled_rows, ours, upload, with_gaps)
            yield from beside_products(peer, name, 40 * MIB, upload, copies)


def in_a_program(peers: Sequence[Library]) -> list[Workload]:
    ours = Ours()
    peer = next((each for each in peers if isinstance(each, PyTorch)), None)

    def uploads(nbytes: int, calls: int, idle_ms: int, target: Target) -> Workload:
        trials = partial(to_device_trials, ours, peers, nbytes)
        count = f"{calls} x " * (calls > 1)
        name = f"to_device, {count}{format_size(nbytes)} after {idle_ms} ms idle"
        paused = partial(_after, partial(time.sleep, idle_ms / 1000), trials)
        return Workload(name, nbytes, paused, target, calls=calls)

    workloads = [*single_uploads(peer), *beside_pytorch(peer)] if peer else []
    workloads += [
        uploads(MIB, 1, 5, Target(BEST_PEER, 1.3)),
        uploads(16 * MIB, 8, 15, Target(LIMIT, 0.8)),
        uploads(256 * MIB, 1, 15, Target(LIMIT, 0.92)),
    ]
    for nbytes in 16 * MIB, 256 * MIB:
        name, target = f"to_host, {format_size(nbytes)}", Target(peer.name if peer else LIMIT, 0.95)
        workloads.append(Workload(name, nbytes, partial(_to_host, ours, peer, nbytes), target))
    paced, frugal = partial(once_a_millisecond, ours), Target(DRIVER, 1 / 1.2, of_cpu=True)
    name = "1.5 MB uploads, one a millisecond"
    workloads.append(Workload(name, PACED_BYTES, paced, frugal, calls=50))
    for upload in (True, False):
        name = f"128 MiB {'up' if upload else 'down'}, with every core busy"
        trials = partial(_beside_the_driver, ours, 128 * MIB, upload)
        workloads.append(
            Workload(name, 128 * MIB, trials, Target(DRIVER, 1), calls=2, setting=_busy_cores)
        )
    return workloads + (list(_beside_products(ours, peer)) if peer else [])
