"""Copies beside matrix products of a decoder's size, on another stream."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from streamcopy._tools.bench.method import LIMIT, OURS, Target, Trial, Workload
from streamcopy._tools.bench.peers import PyTorch

_BYTES_A_GRAPH = 160 << 20  # What crosses the link while 100 products run, or a little less.


def _products(peer: PyTorch) -> Trial:
    torch = peer.torch
    left, right = (torch.randn(rows, 8192, device="cuda").half() for rows in (64, 8192))
    result = left @ right
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(100):
            torch.mm(left, right, out=result)
    graph.operands = left, right, result
    return Trial(graph.replay, peer.stream.synchronize, np.array, np.array(None), peer.scope)


def beside_products(
    peer: PyTorch, name: str, nbytes: int, upload: bool, copies: Callable[[], dict[str, Trial]]
) -> list[Workload]:
    """The copies' time beside the products, and the products' beside the copies."""
    settle, calls = peer.torch.cuda.synchronize, max(2 * _BYTES_A_GRAPH // nbytes, 1)

    def start(trial: Trial, count: int) -> None:
        settle()
        with trial.scope():
            for _ in range(count):
                trial.call()

    def time_copies() -> dict[str, Trial]:
        trials = copies()
        busy = partial(start, _products(peer), 2 * calls * nbytes // _BYTES_A_GRAPH + 1)
        return {
            OURS: replace(trials[OURS], before=busy),
            LIMIT: replace(trials[LIMIT], before=settle),
        }

    def time_products() -> dict[str, Trial]:
        products = _products(peer)
        busy = partial(start, copies()[OURS], 3 * _BYTES_A_GRAPH // nbytes + 1)
        return {OURS: replace(products, before=busy), "alone": replace(products, before=settle)}

    slowdown = Target("alone", 1 / (1.15 if upload else 1.1))
    return [
        Workload(f"{name}, beside products", nbytes, time_copies, Target(LIMIT, 0.8), calls=calls),
        Workload(f"100 products beside {name}", nbytes, time_products, slowdown, calls=1),
    ]
