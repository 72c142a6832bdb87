"""Times each contender with pytest-benchmark, and ends with the targets. A miss fails the run."""

import pytest

import streamcopy as sc
from streamcopy import _system
from streamcopy._tools.bench import method

_results = {}
_notes = []


def pytest_addoption(parser):
    parser.addoption("--chart", metavar="FILE.png", help="draw the headline figures")


@pytest.fixture(scope="session", autouse=True)
def _warm():
    sc.warm_up()


@pytest.fixture
def race(benchmark):
    """Runs a workload. pytest-benchmark gets our rounds; the peers' rounds take turns with them."""

    def run(workload, *further_targets):
        if _system.driver().simulated and workload.nbytes > 64 << 20:
            pytest.skip("too large for the simulator")
        trials = workload.trials()
        calls, rounds = method.plan_rounds(workload, trials)
        turns = []

        def others():
            names = [name for name in trials if name != method.OURS]
            turns.append({name: trials[name].take_turn(calls[name]) for name in names})

        def ours():
            turns[-1][method.OURS] = trials[method.OURS].take_turn(calls[method.OURS])

        with workload.setting():
            benchmark.pedantic(ours, setup=others, rounds=rounds)
        timings = method.medians(turns, trials)
        for target in workload.target, *further_targets:  # Without the trials and their memory.
            _results[workload._replace(target=target, trials=dict)] = timings
        benchmark.extra_info.update(calls_a_round=calls[method.OURS], seconds=timings)

    return run


@pytest.fixture
def note():
    """Adds a line below the table."""
    return _notes.append


def _misses():
    return method.misses(_results.items()) + [each for each in _notes if method.MISSED in each]


def pytest_sessionfinish(session):
    if _misses() and not _system.driver().simulated and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(_system.describe_machine() + " CPU time is in brackets.")
    by_contenders = {}
    for workload, timings in _results.items():
        by_contenders.setdefault(tuple(timings), []).append((workload, timings))
    tables = [method.table(each, with_cpu=True) for each in by_contenders.values()]
    for text in [*tables, *_notes]:
        terminalreporter.write_line(text + "\n")
    if _misses():
        terminalreporter.section("missed targets")
        terminalreporter.write_line("\n".join(_misses()))
    if path := terminalreporter.config.getoption("--chart"):
        import chart

        chart.draw({each.name: timings for each, timings in _results.items()}, path)
