"""How a workload is timed and judged."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from streamcopy import _system

OURS = "streamcopy"
LIMIT = "limit"
BEST_PEER = "best peer"
MISSED = "MISSED"
FEWEST_ROUNDS, FIXED_ROUNDS, MOST_ROUNDS = 5, 11, 21


def random_bytes(nbytes: int) -> NDArray[np.uint8]:
    words = np.random.default_rng().bit_generator.random_raw(-(-nbytes // 8))
    return np.asarray(words).view(np.uint8)[:nbytes]


def _running_threads() -> int:
    count = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It has ended.
            count += (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    return count


def _let_threads_settle() -> None:
    """OpenMP's threads spin on every core for milliseconds after PyTorch has used them."""
    deadline = time.monotonic() + 0.2
    while _running_threads() > 1 and time.monotonic() < deadline:
        pass


class Timing(NamedTuple):
    """For one call. The CPU time is that of all the process's threads."""

    seconds: float
    cpu_seconds: float


@dataclass(frozen=True)
class Trial:
    """One contender's way of doing a workload."""

    call: Callable[[], Any]
    drain: Callable[[], object]
    fetch: Callable[[Any], NDArray[Any]]
    """Takes what the last call returned, and gives the bytes that arrived."""
    expected: NDArray[Any]
    scope: Callable[[], AbstractContextManager[object]] = nullcontext
    before: Callable[[], object] | None = None
    """What the program does just before a round. The round then has no call to warm up."""

    def measure(self, calls: int) -> Timing:
        """Calls back to back, with the stream drained at the end."""
        call = self.call
        with self.scope():
            if self.before:
                self.before()
            cpu_start, start = time.process_time(), time.perf_counter()
            for _ in range(calls):
                call()
            self.drain()
            seconds = time.perf_counter() - start
            return Timing(seconds / calls, (time.process_time() - cpu_start) / calls)

    def run(self, calls: int) -> float:
        return self.measure(calls).seconds

    def take_turn(self, calls: int) -> Timing:
        """`measure`, clear of what the contender before it left in the cores and their caches."""
        _let_threads_settle()
        if calls > 1 and not self.before:
            self.run(1)
        return self.measure(calls)

    def check(self) -> None:
        with self.scope():
            result = self.call()
            self.drain()
            if not np.array_equal(self.fetch(result), self.expected):
                raise OSError("a benchmark delivered wrong bytes")

    def prepare(self, round_seconds: float) -> tuple[int, float]:
        """Warm up. Returns a round's calls and its seconds."""
        seconds = min(self.run(1), self.run(1))
        if seconds > 0.02:
            return 1, seconds
        calls = min(max(int(round_seconds / self.run(4)), 3), 2000)
        return calls, calls * self.run(calls)


class Target(NamedTuple):
    """Our speed is at least `factor` times that of the baseline, after `allowance_s` is spent."""

    baseline: str
    factor: float
    allowance_s: float = 0
    of_cpu: bool = False
    or_of_limit: float = 0
    """This share of the limit's speed is enough too."""

    def __str__(self) -> str:
        allowance = f" + {self.allowance_s * 1e6:.1f} us" if self.allowance_s else ""
        other = f", or {self.or_of_limit:.3g}x {LIMIT}" if self.or_of_limit else ""
        return f"{self.factor:.3g}x {self.baseline}{allowance}{' in CPU time' * self.of_cpu}{other}"

    def reached(self, timings: Mapping[str, Timing]) -> float | None:
        """Our speed over the baseline's, if there is one to judge by."""
        seconds = {name: each[self.of_cpu] for name, each in timings.items()}
        peers = [value for name, value in seconds.items() if name not in (OURS, LIMIT)]
        baseline = (
            min(peers, default=0) if self.baseline == BEST_PEER else seconds.get(self.baseline)
        )
        if not (baseline or self.allowance_s) or not seconds[OURS] or _system.driver().simulated:
            return None
        return ((baseline or 0) + self.allowance_s) / seconds[OURS]

    def verdict(self, timings: Mapping[str, Timing]) -> str:
        if (reached := self.reached(timings)) is None:
            return "not judged"
        near_limit = self.or_of_limit and Target(LIMIT, 1).reached(timings)
        met = reached >= self.factor or (near_limit and near_limit >= self.or_of_limit)
        return f"{'met' if met else MISSED}, {reached:.2f}x"


class Workload(NamedTuple):
    name: str
    nbytes: int
    trials: Callable[[], dict[str, Trial]]
    target: Target | None = None
    round_seconds: float = 0.01
    calls: int | None = None
    """In a round, in place of as many as fill it."""
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    """What goes on beside all the rounds."""


Results = Iterable[tuple[Workload, Mapping[str, Timing]]]


def plan_rounds(workload: Workload, trials: Mapping[str, Trial]) -> tuple[dict[str, int], int]:
    """The calls in each contender's round, and the number of rounds.

    A shared CPU changes speed many times a second, so many short rounds compare best.
    """
    for name, trial in trials.items():
        try:
            trial.check()
        except OSError as error:
            error.add_note(f"with {name}, in {workload.name}")
            raise
    if workload.calls:
        for trial in trials.values():
            trial.run(workload.calls)
        return dict.fromkeys(trials, workload.calls), FIXED_ROUNDS
    plans = {name: trial.prepare(workload.round_seconds) for name, trial in trials.items()}
    affordable = int(150 * workload.round_seconds / sum(seconds for _, seconds in plans.values()))
    rounds = min(max(affordable, FEWEST_ROUNDS), MOST_ROUNDS)
    return {name: calls for name, (calls, _) in plans.items()}, rounds


def medians(turns: Sequence[Mapping[str, Timing]], names: Iterable[str]) -> dict[str, Timing]:
    return {
        name: Timing(*map(statistics.median, zip(*(turn[name] for turn in turns), strict=True)))
        for name in names
    }


def measure(workload: Workload, rounds: int | None) -> dict[str, Timing]:
    """Each contender's median, from rounds that take turns."""
    trials = workload.trials()
    calls, planned = plan_rounds(workload, trials)
    with workload.setting():
        turns = [
            {name: trial.take_turn(calls[name]) for name, trial in trials.items()}
            for _ in range(rounds or planned)
        ]
    return medians(turns, trials)


def _format_time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def table(results: Results, with_cpu: bool = False) -> str:
    results = list(results)
    names = dict.fromkeys(name for _, timings in results for name in timings)
    rows = []
    for workload, timings in results:
        row = {"work": workload.name} | dict.fromkeys(names, "")
        for name, (seconds, cpu_seconds) in timings.items():
            row[name] = _format_time(seconds) + f" ({_format_time(cpu_seconds)})" * with_cpu
        if workload.target:
            row |= {"target": str(workload.target), "result": workload.target.verdict(timings)}
        rows.append(row)
    return tabulate(rows, "keys", tablefmt="github", disable_numparse=True)


def misses(results: Results) -> list[str]:
    return [
        f"{workload.name}: {verdict} against a target of {workload.target}"
        for workload, timings in results
        if workload.target and (verdict := workload.target.verdict(timings)).startswith(MISSED)
    ]


def report(workloads: Iterable[Workload], rounds: int | None = None) -> str:
    return table((each, measure(each, rounds)) for each in workloads)
