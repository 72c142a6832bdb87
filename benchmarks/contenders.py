import functools

import pytest

from streamcopy._tools.bench import find_peers


@functools.cache
def peers():
    return find_peers()


def peer(name):
    found, absent = peers()
    if name in absent:
        pytest.skip(f"{name} is left out: {absent[name]}")
    return next(each for each in found if each.name == name)


def each_of(workloads):
    return pytest.mark.parametrize("workload", workloads, ids=lambda each: each.name)
