"""The table that `streamcopy bench` prints, and the same table under tuned settings."""

import dataclasses
import time
from functools import partial

import pytest

import streamcopy as sc
from contenders import each_of, peers
from streamcopy import _settings, _system
from streamcopy._bench import headline
from streamcopy._bench.method import OURS, Target


@each_of(headline(peers()[0]))
def test_headline(workload, race):
    race(workload)


@pytest.fixture(scope="module")
def tunings():
    results = []
    for _ in range(3):
        start = time.monotonic()
        result = sc.tune(max_size="64KiB", quick=True) if _system.driver().simulated else sc.tune()
        results.append((result, time.monotonic() - start))
    return results


def test_three_tuning_runs(tunings, note):
    assert all(result.measurements for result, _ in tunings)
    agree = len({result.threshold.nbytes for result, _ in tunings}) == 1
    note(
        f"tune: three runs {'agree' if agree else 'DISAGREE'}; the slowest took "
        f"{max(seconds for _, seconds in tunings):.0f} s (target: 60). {tunings[0][0]!r}"
    )


@each_of(headline([]))
def test_tuned_against_the_defaults(workload, tunings, race):
    defaults = {name: each.default for name, each in sc.settings().items()}

    def trials():
        trial = workload.trials()[OURS]

        def under(values):
            scope = partial(_settings.overridden, defaults | values)
            return dataclasses.replace(trial, scope=scope)

        return {OURS: under(tunings[0][0].settings), "defaults": under({})}

    target = Target("defaults", 1 / 1.05)
    race(workload._replace(name=f"tuned: {workload.name}", trials=trials, target=target))
