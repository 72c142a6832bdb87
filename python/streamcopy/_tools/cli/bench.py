"""`streamcopy bench`."""

import argparse
import sys

from streamcopy import _system
from streamcopy._tools import bench
from streamcopy._tools.bench import method


def run(arguments: argparse.Namespace) -> None:
    print(_system.describe_machine())
    peers, absent = bench.find_peers()
    for name, reason in absent.items():
        print(f"{name} is left out: {reason}")
    missed = []
    for title, workloads in (
        ("Back to back, on quiet cores.", bench.headline(peers)),
        ("Inside a program.", bench.in_a_program(peers)),
    ):
        results = [
            (each, method.measure(each, 3 if arguments.quick else None))
            for each in workloads
            if not arguments.quick or each.nbytes <= 16 << 20
        ]
        print(f"\n{title} CPU time is in brackets.\n\n{method.table(results, with_cpu=True)}")
        missed += method.misses(results)
    if missed:
        sys.stdout.flush()
        sys.exit("\n".join(["\nMissed targets:", *missed]))
