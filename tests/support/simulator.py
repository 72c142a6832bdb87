"""The simulator's controls."""

import ctypes
import functools
from contextlib import contextmanager

from streamcopy import _system


@functools.cache
def _library():
    library = ctypes.CDLL(_system.driver().library)
    library.streamcopy_sim_control.argtypes = [ctypes.c_char_p, ctypes.c_int, ctypes.c_longlong]
    library.streamcopy_sim_control.restype = ctypes.c_longlong
    library.streamcopy_sim_set_timing.argtypes = [ctypes.c_int, ctypes.c_double, ctypes.c_double]
    return library


def knob(name, value=None):
    """Return a knob's value, and then set it if a value is given."""
    return _library().streamcopy_sim_control(name.encode(), value is not None, value or 0)


@contextmanager
def knobs(**values):
    before = {name: knob(name, value) for name, value in values.items()}
    try:
        yield
    finally:
        for name, value in reversed(before.items()):
            knob(name, value)


@contextmanager
def with_second_addresses():
    """On the simulator, what is registered meanwhile has another address on the device."""
    same_addresses = 91
    if _system.driver().simulated:
        knob("clear_attribute", same_addresses)
    try:
        yield
    finally:
        if _system.driver().simulated:
            knob("set_attribute", same_addresses)


def set_timing(route, latency_ns=2000, bytes_per_ns=50):
    number = ["plain", "overlap", "batch"].index(route)
    _library().streamcopy_sim_set_timing(number, latency_ns, bytes_per_ns)


class Log(list):
    def sizes(self, name):
        return [size for each, size, _ in self if each == name]

    def queued(self):
        return {name for name, _, _ in self} - {"cuPointerGetAttributes", "cuEventRecord", "piece"}


@contextmanager
def logged(every_call=False):
    """Give a list that, after the block, has the driver calls as (name, size, flags).

    It has those that queue work, or with `every_call` all of this thread's, without sizes.
    """
    log = Log()

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def take(line):
        name, size, flags = line.decode().split()
        log.append((name, int(size), int(flags)))

    try:
        with knobs(**{"trace_thread": knob("this_thread")} if every_call else {"logging": 1}):
            yield log
    finally:
        _library().streamcopy_sim_take_log(take)
