import functools
import os
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from traceback import walk_stack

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
def stalled_until_blocked(stream, timeout=20):
    """Like `stall`, for a block that may wait for the stream. It ends once this thread waits.

    Leaving the block waits too, so work on other streams gets its chance to overtake. After
    `timeout` seconds the stream is let go, and the block raises `TimeoutError`.
    """
    entered, abandoned = threading.Event(), threading.Event()

    def hold_up():
        try:
            with stall(stream, timeout):
                entered.set()
                _wait_until_others_are_blocked(abandoned, time.monotonic() + timeout + 1)
        finally:
            entered.set()

    with ThreadPoolExecutor(1) as pool:
        holder = pool.submit(hold_up)
        try:
            entered.wait()
            yield
            holder.result()
        finally:
            abandoned.set()


_LOOKS_TO_BE_SURE = 20
_SLOW_CODE = "importlib._bootstrap", "torch/_dynamo/convert_frame", "torch/_inductor/compile_fx"


def _wait_until_others_are_blocked(abandoned, deadline):
    """They are once each stays at one instruction, look after look, while it sleeps or spins.

    All of Python's threads count, since the test's may be waiting for one that is still at work.
    One long computation in C cannot be told from a spinning wait, so warm it up before the block.
    """
    looks, stacks, usage = 0, None, {}
    while looks < _LOOKS_TO_BE_SURE and time.monotonic() < deadline and not abandoned.wait(0.005):
        earlier_stacks, stacks = stacks, _other_stacks()
        earlier_usage, usage = usage, _other_threads_usage()
        files = {file for stack in stacks.values() for file, _, _ in stack}
        if stacks != earlier_stacks or any(each in file for file in files for each in _SLOW_CODE):
            looks = 0
        else:  # A thread that neither sleeps nor uses the CPU only waits for a core, or the disk.
            looks += all(
                asleep or ticks > earlier_usage.get(thread, (asleep, ticks))[1]
                for thread, (asleep, ticks) in usage.items()
            )


def _other_stacks():
    """Without the frames themselves, which would keep their variables alive."""
    return {
        thread: [(each.f_code.co_filename, line, each.f_lasti) for each, line in walk_stack(frame)]
        for thread, frame in sys._current_frames().items()
        if thread != threading.get_ident()
    }


def _other_threads_usage():
    """For each, whether it is asleep, and its ticks of CPU time."""
    found = {}
    for thread in {each.native_id for each in threading.enumerate()} - {threading.get_native_id()}:
        with suppress(OSError):  # It has ended.
            fields = Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()
            found[thread] = fields[0] == "S", int(fields[11]) + int(fields[12])
    return found


def on_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result(120)


def build_library(name, folder, *options):
    """Compile `support/<name>.cpp` into a shared library, and return its path."""
    source, library = TESTS / "support" / f"{name}.cpp", folder / f"{name}.so"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", source]
    subprocess.run([*command, "-o", library, "-ldl", *options], check=True)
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
