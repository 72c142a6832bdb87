"""The ratios that a run is compared with. Each architecture has a file, which `--record` writes."""

import json
from pathlib import Path

from streamcopy import _system

CLEARLY_WORSE = 0.7
"""On shared cores, a ratio moves by a fifth from one run to the next."""


class Ratios:
    """Our speed over that of a peer or the limit in the same run, by the name of the benchmark."""

    def __init__(self, path=None):
        major, minor = _system.device().capability
        self.path = path or Path(__file__).with_name("recorded") / f"sm_{major}{minor}.json"
        self.recorded = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.measured = {}

    def regressions(self, ratios):
        return [
            f"{name} is {ratio:.2f}x, and {self.recorded[name]:.2f}x is recorded"
            for name, ratio in ratios.items()
            if ratio < CLEARLY_WORSE * self.recorded.get(name, 0)
        ]

    def save(self):
        ratios = self.recorded | {
            name: float(f"{each:.3g}") for name, each in self.measured.items()
        }
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_text(json.dumps(ratios, indent=0, sort_keys=True) + "\n")
