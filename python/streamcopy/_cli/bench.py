"""`streamcopy bench`."""

import argparse

from streamcopy import _bench, _system


def run(arguments: argparse.Namespace) -> None:
    print(_system.describe_machine())
    peers, absent = _bench.find_peers()
    for name, reason in absent.items():
        print(f"{name} is left out: {reason}")
    workloads = [
        each for each in _bench.headline(peers) if not arguments.quick or each.nbytes <= 16 << 20
    ]
    print()
    print(_bench.report(workloads, rounds=3 if arguments.quick else None))
