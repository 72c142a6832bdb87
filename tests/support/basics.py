import functools
import os
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import streamcopy as sc
from streamcopy.testing import stall

KIB, MIB = 1 << 10, 1 << 20
TESTS = Path(__file__).resolve().parents[1]
PRELUDE = """
import os, sys, threading, time, weakref
import numpy as np
import streamcopy as sc
from streamcopy.testing import capture, stall
from support import simulator
from support.basics import *
"""


def random_bytes(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8).copy()


def pinned_filled(nbytes, value):
    array = sc.pinned_empty(nbytes)
    array[:] = value
    return array


def pageable_filled(nbytes, value):
    return np.full(nbytes, value, np.uint8)


def device_filled(nbytes, value, stream=None):
    array = sc.to_device(pageable_filled(nbytes, value), stream)
    drain(stream)
    return array


def values_in(array, stream=None):
    return set(np.unique(sc.to_host(array, stream)).tolist())


def drain(stream):
    sc.keep_alive(stream).wait(60)


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {timeout} s; {sc.stats()}"
        time.sleep(0.001)


class Token:
    """Anything to hold and to watch."""


def let_releases_run():
    """Return once all that could be let go has been, so what is still alive is being held."""
    for _ in range(3):  # One release can set off another.
        watches = [_watch_a_token(stream) for stream in _probe_streams()]
        eventually(lambda watches=watches: any(watch() is None for watch in watches))


def _watch_a_token(stream):
    token = Token()
    sc.keep_alive(stream, token)
    return weakref.ref(token)


@functools.cache
def _probe_streams():
    """Several, since on a GPU one of them may share a hardware queue with a stalled stream."""
    return [sc.Stream() for _ in range(3)]


@contextmanager
def release_thread_blocked(stream):
    entered, go_on = threading.Event(), threading.Event()

    class Blocker:
        def __del__(self):
            entered.set()
            go_on.wait(60)

    with stall(stream):  # So that the call itself does not find it finished.
        sc.keep_alive(stream, Blocker())
    assert entered.wait(20)
    try:
        yield
    finally:
        go_on.set()


@contextmanager
def stalled_for_a_moment(stream):
    """For a block that is meant to wait for the stream."""
    entered = threading.Event()

    def hold_up():
        with stall(stream):
            entered.set()
            time.sleep(0.3)

    (thread := threading.Thread(target=hold_up)).start()
    assert entered.wait(20)
    yield
    thread.join()


def on_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result(120)


def build_library(name, folder):
    """Compile `support/<name>.cpp` into a shared library, and return its path."""
    source, library = TESTS / "support" / f"{name}.cpp", folder / f"{name}.so"
    compiler = os.environ.get("CXX", "c++")
    subprocess.run(
        [compiler, "-std=c++20", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True
    )
    return library


def run(*command, cwd=None, **variables):
    """Run Python in a new process. A variable that is None is unset."""
    merged = {**os.environ, **variables}
    merged["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), merged.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, command)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=240,
    )


def run_script(code, **variables):
    """Run code in a new process, which must end well and in silence. Returns what it printed."""
    result = run("-c", PRELUDE + textwrap.dedent(code), **variables)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr or result.returncode
    return result.stdout.strip()
