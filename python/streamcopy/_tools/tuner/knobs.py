"""Tunes staging, the kernel's crossovers and adding, by timing the calls that users make."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from streamcopy import _core
from streamcopy._config import settings
from streamcopy._tools.tuner import analysis
from streamcopy._tools.tuner.result import DIRECTIONS
from streamcopy._tools.tuner.sweep import Buffers

Work = Callable[[], object]

_BULK_REDUCE, _VECTOR_ATOMICS = 2, 3
_PITCHES = (32, 48, 64, 96, 128, 192, 256, 384)
_LEAST_RUNS = 4096  # With fewer, a view always takes a 2D copy.
_LONG_ENOUGH_NS = 5e6  # Beside this, the cost of draining the stream does not matter.


def count_steps(has_kernel: bool) -> int:
    return 2 + has_kernel * (len(DIRECTIONS) + 2)


def _time_calls_ns(buffers: Buffers, work: Work, calls: int) -> float:
    start = time.perf_counter_ns()
    for _ in range(calls):
        work()
    buffers.stream.synchronize()
    return (time.perf_counter_ns() - start) / calls


def _time_ns(buffers: Buffers, work: Work, nbytes: int) -> float:
    first_ns = _time_calls_ns(buffers, work, 1)  # It also pays for the change from another route.
    calls = min((8 << 20) // nbytes, 64, int(_LONG_ENOUGH_NS / max(first_ns, 1)))
    return _time_calls_ns(buffers, work, max(calls, 1))


def _tune_staging(
    buffers: Buffers, name: str, candidates: Sequence[int], others: Mapping[str, int], rounds: int
) -> int:
    """The first candidate is the default."""
    sizes = sorted({min(nbytes, buffers.nbytes) for nbytes in (1 << 20, 16 << 20, 64 << 20)})
    pageable = buffers.host_src[: sizes[-1]].copy()
    device, stream = buffers.device_dst, buffers.stream
    jobs = [
        (partial(_core.copy_prefix, dst, src, nbytes, stream), nbytes)
        for nbytes in sizes
        for dst, src in ((device, pageable), (pageable, device))
    ]
    times = np.empty((rounds + 1, len(candidates), len(jobs)))
    for turn in range(rounds + 1):
        for i, value in enumerate(candidates):
            with settings.overridden({**others, name: value}):
                times[turn, i] = [_time_ns(buffers, *job) for job in jobs]
    return candidates[analysis.choose_candidate(times[1:])]


def _time_routes(
    buffers: Buffers, direction: str, shapes: Sequence[tuple[int, int]], rounds: int
) -> NDArray[np.float64]:
    """Indexed by round, shape, and then 0 without the kernel or 1 with it."""
    dst, src = buffers.addresses(direction)
    times = np.empty((rounds + 1, len(shapes), 2))
    for turn in range(rounds + 1):
        for i, (count, nbytes) in enumerate(shapes):
            offsets = np.arange(count) * nbytes  # Reversed on one side, so that none merge.
            table = (dst + offsets, src + offsets[::-1], np.full(count, nbytes), buffers.stream)
            for kernel in (False, True):
                work = partial(_core.copy_pointers, *table, use_kernel=kernel)
                times[turn, i, int(kernel)] = _time_ns(buffers, work, count * nbytes)
    return times[1:]


def _tune_crossovers(
    buffers: Buffers, direction: str, defaults: Mapping[str, int], rounds: int
) -> dict[str, int]:
    tuned = {}
    counts = [each for each in (1, 2, 3, 4, 6, 8, 12, 16, 32) if each << 12 <= buffers.nbytes]
    if len(counts) > 1:
        name = f"{direction}_kernel_min_pieces"
        times = _time_routes(buffers, direction, [(count, 4096) for count in counts], rounds)
        last_without = analysis.nearest_cut(
            counts, times[..., 0], times[..., 1], defaults[name] - 1
        )
        tuned[name] = last_without + 1
    sizes = [1 << power for power in range(12, 23) if 64 << power <= buffers.nbytes]
    if len(sizes) > 1:
        name = f"{direction}_kernel_max_size"
        times = _time_routes(buffers, direction, [(64, nbytes) for nbytes in sizes], rounds)
        tuned[name] = analysis.nearest_cut(sizes, times[..., 1], times[..., 0], defaults[name])
    return tuned


def _view_uploads(buffers: Buffers, count: int) -> list[Work]:
    """For each of `_PITCHES`, a call that uploads `count` runs of half that size."""
    jobs: list[Work] = []
    for pitch in _PITCHES:
        src = buffers.host_src[: count * pitch].reshape(count, pitch)[:, : pitch // 2]
        dst = _core.device_empty(src.shape, stream=buffers.stream)
        jobs.append(partial(_core.copy, dst, src, buffers.stream))
    return jobs


def _tune_views(buffers: Buffers, defaults: Mapping[str, int], rounds: int) -> dict[str, int]:
    """Times the kernel against a 2D copy."""
    name, most = "view_kernel_max_pitch", min(buffers.nbytes, 32 << 20) // _PITCHES[-1]
    if (count := _LEAST_RUNS) > most:
        return {}
    jobs = _view_uploads(buffers, count)
    while count < most and _time_ns(buffers, jobs[0], 8 << 20) < _LONG_ENOUGH_NS / 10:
        jobs = _view_uploads(buffers, count := min(most, 4 * count))
    times = np.empty((rounds + 1, len(jobs), 2))
    for turn in range(rounds + 1):
        for i, pitch in enumerate((_PITCHES[-1], 0)):
            with settings.overridden({name: pitch}):
                times[turn, :, i] = [_time_ns(buffers, job, 2 << 20) for job in jobs]
    return {name: analysis.nearest_cut(_PITCHES, times[1:, :, 0], times[1:, :, 1], defaults[name])}


def _additions(buffers: Buffers, count: int) -> list[partial[_core.Transfer]]:
    """Calls that each add `count` rows of 512 bytes."""
    random, stream = np.random.default_rng(0), buffers.stream
    index = _core.to_device(random.integers(count, size=count), stream)
    jobs = []
    for dtype, width in (("float32", 128), ("float16", 256)):
        values = random.random((count, width), np.float32).astype(dtype)
        dst, src = (_core.to_device(values, stream) for _ in range(2))
        jobs.append(partial(_core.add_rows, dst, src, stream, dst_index=index))
    return jobs


def _tune_adding(buffers: Buffers, rounds: int) -> dict[str, int]:
    """Times vector atomics, which are the default, against bulk reduction."""
    most = min(buffers.nbytes, 64 << 20) // 512
    jobs = _additions(buffers, count := min(most, 64))
    while count < most and _time_ns(buffers, jobs[0], 8 << 20) < _LONG_ENOUGH_NS:
        jobs = _additions(buffers, count := min(most, 4 * count))
    with settings.overridden({"add_route": _BULK_REDUCE}):
        if not _core.explain_add(*jobs[0].args, **jobs[0].keywords).reason.startswith("bulk"):
            return {}
    times = np.empty((rounds + 1, 2, len(jobs)))
    for turn in range(rounds + 1):
        for i, route in enumerate((_VECTOR_ATOMICS, _BULK_REDUCE)):
            with settings.overridden({"add_route": route}):
                times[turn, i] = [_time_ns(buffers, job, 1 << 20) for job in jobs]
    return {"use_bulk_reduce": analysis.choose_candidate(times[1:])}


def run(
    buffers: Buffers, defaults: Mapping[str, int], rounds: int, has_kernel: bool, step: Work
) -> dict[str, int]:
    """Return the settings that beat their defaults."""
    cpus = max(len(os.sched_getaffinity(0)), defaults["staging_threads"])  # OpenMP may bind us.
    options = {
        "staging_threads": [each for each in (1, 2, 4, 6, 8, 12, 16) if each <= cpus],
        "chunk_size": [512 << 10, 1 << 20, 2 << 20],
    }
    tuned = {name: defaults[name] for name in options}
    for name, values in options.items():
        candidates = list(dict.fromkeys([defaults[name], *values]))
        tuned[name] = _tune_staging(buffers, name, candidates, tuned, rounds)
        step()
    for direction in DIRECTIONS if has_kernel else ():
        tuned |= _tune_crossovers(buffers, direction, defaults, rounds)
        step()
    if has_kernel:
        tuned |= _tune_views(buffers, defaults, rounds)
        step()
        tuned |= _tune_adding(buffers, rounds)
        step()
    return {name: value for name, value in tuned.items() if value != defaults[name]}
