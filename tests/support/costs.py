"""Small calls, and what one of them costs in a loop. As a script, it needs `counter.cpp`."""

import ctypes
import itertools
import json
import statistics
from functools import partial

import numpy as np

import streamcopy as sc
from support import driver, simulator
from support.basics import drain, pinned_filled
from support.consumers import Closable


def pinned_copy(stream, export=lambda array: None):
    device = sc.device_empty(4096, stream=stream)
    export(device)
    return partial(sc.copy, device, pinned_filled(4096, 7), stream)


def upload_and_drop(stream):
    source = pinned_filled(4096, 7)

    def call():
        sc.to_device(source, stream)

    return call


def in_turn(*calls):
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def after_registrations_have_touched(stream):
    pool = np.zeros(1 << 16, "u1")
    other = sc.register(np.zeros(4096, "u1"))
    with sc.register(pool[:4096]), sc.register(pool[4096:]):
        pass
    call = pinned_copy(stream)
    return lambda keep=other: call()


def prepared_pieces(stream):
    sources = [pinned_filled(1024, 7)[:64] for _ in range(40)]
    targets = [sc.device_empty(64, stream=stream) for _ in sources]
    return partial(sc.prepare(targets, sources).run, stream)


def prepared_layers(stream):
    cache = [sc.device_empty((2, 16, 64), stream=stream) for _ in range(80)]
    swap = sc.prepare_rows(sc.pinned_empty((16, 2, 80, 64)).swapaxes(0, 2), cache, axis=2)
    return partial(swap.run, stream, dst_index=[1, 5], src_index=[7, 2])


CALLS = {
    "pinned": pinned_copy,
    "pageable": lambda s: partial(sc.copy, sc.device_empty(4096, stream=s), bytes(4096), s),
    "to_device": upload_and_drop,
    "legacy stream": lambda _: pinned_copy(0),
    "another library's stream": lambda _: pinned_copy(Closable()),
    "two of its streams in turn": lambda _: in_turn(
        pinned_copy(Closable()), pinned_copy(Closable())
    ),
    "after DLPack": lambda s: pinned_copy(s, lambda array: array.__dlpack__(stream=1)),
    "after the array interface": lambda s: pinned_copy(s, lambda a: a.__cuda_array_interface__),
    "after registrations have touched": after_registrations_have_touched,
    "prepared pair": lambda s: partial(sc.prepare(*pinned_copy(s).args[:2]).run, s),
    "prepared pieces": prepared_pieces,
    "prepared layers": prepared_layers,
}


def usual(measure, name):
    """The commonest answer of `measure(call)`: every 32nd call also retires earlier ones."""
    stream = sc.Stream()
    results, answers = [], []
    with driver.primary_context():
        call = CALLS[name](stream)
        for _ in range(100):
            answers.append(measure(lambda: results.append(call())))
            # No backlog builds up, so the timeline's size does not depend on timing.
            (results.pop() or sc.keep_alive(stream)).wait(60)
            drain(0)
    return statistics.mode(answers[-31:])


def driver_calls(call):
    with simulator.logged(every_call=True) as log:
        call()
    return " ".join(name.removeprefix("cu") for name, _, _ in log)


def host_costs(call):
    """Allocations, locks, and calls of `msync`, by which a stream's handle is checked."""
    counter, counts = ctypes.PyDLL(None), (ctypes.c_long * 3)()
    counter.start_counting()
    call()
    counter.stop_counting(counts)
    return tuple(counts)


if __name__ == "__main__":
    sc.warm_up()
    print(json.dumps({name: usual(host_costs, name) for name in CALLS}))
