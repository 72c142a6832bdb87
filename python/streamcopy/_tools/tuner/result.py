"""What the tuner measures and what it concludes."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcopy._config.profiles import Machine

DIRECTIONS = ("upload", "download", "device")
METRICS = ("submit_ns", "device_ns", "end_to_end_ns", "kernel_slowdown")


@dataclass(frozen=True)
class Samples:
    sizes: list[int]
    conditions: list[tuple[str, bool]]
    """A direction, and whether a kernel loads the SMs."""
    routes: tuple[str, ...]
    values: NDArray[np.float64]
    """Indexed by round, condition, size, route and metric."""

    def device_ns(self, route: str) -> NDArray[np.float64]:
        return self.values[..., self.routes.index(route), METRICS.index("device_ns")]


class Measurement(NamedTuple):
    """Medians over the rounds. A spread is the interquartile range."""

    direction: str
    loaded: bool
    nbytes: int
    route: str
    submit_ns: float
    submit_ns_spread: float
    device_ns: float
    device_ns_spread: float
    end_to_end_ns: float
    end_to_end_ns_spread: float
    kernel_slowdown: float
    kernel_slowdown_spread: float


class Fit(NamedTuple):
    """Device time as latency + size / bandwidth. The latter is None if size had no effect."""

    direction: str
    loaded: bool
    route: str
    latency_ns: float
    gb_per_s: float | None


class Threshold(NamedTuple):
    nbytes: int
    significant: bool
    interval: tuple[int, int] | None
    """The 95% confidence interval, if the flag made a significant difference."""
    verdict: str


@dataclass(frozen=True, repr=False)
class Tuning:
    """The result of `tune`."""

    machine: Machine
    heading: str
    settings: dict[str, int]
    """The overlap threshold, and each other setting that beat its default."""
    threshold: Threshold
    fits: list[Fit]
    measurements: list[Measurement]
    saved_to: Path | None

    def __repr__(self) -> str:
        return f"<Tuning {self.settings}: {self.threshold.verdict}>"
