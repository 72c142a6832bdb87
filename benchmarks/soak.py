"""Copies and exports on several threads. Fails on a wrong byte, or if memory keeps growing."""

import argparse
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import streamcopy as sc
from streamcopy import _system
from streamcopy._tools.bench.headline import pinned_copy
from streamcopy._tools.bench.method import random_bytes

PHASES = 10
COPIES_A_TRIP = 3
DATA = random_bytes(40 << 20)
peaks = {"device_in_use": 0, "device_reserved": 0}


def trips(count: int, stream: sc.Stream, seed: int) -> None:
    choose, consumer = random.Random(seed), sc.Stream()
    largest = choose.choice([1 << 20, 4 << 20, 32 << 20])
    for _ in range(count):
        nbytes = choose.randrange(1, largest if choose.random() < 0.002 else 16 << 10)
        expected = DATA[choose.randrange(4 << 20) :][:nbytes]
        pinned, read = choose.random() < 0.5, choose.choice(["auto", "now"])
        source = pinned_copy(expected) if pinned else expected.copy()
        if choose.random() < 0.2:
            (device,) = sc.to_device_batch([source], stream, read=read)
        else:
            device = sc.to_device(source, stream, read=read)
        if read == "now" or not pinned:
            source[:] = 0
        del source
        device = sc.to_device(device, stream)
        result = sc.pinned_empty(nbytes) if choose.random() < 0.5 else np.empty_like(expected)
        if nbytes > 16 << 10:
            now = sc.stats()
            peaks.update({name: max(peak, getattr(now, name)) for name, peak in peaks.items()})
        if choose.random() < 0.3:  # As another library would take it, read it and forget it.
            taken = device.__dlpack__(stream=consumer.handle)
            sc.memcpy_async(result.ctypes.data, device.ptr, nbytes, consumer)
            del device, taken
            consumer.synchronize()
        else:
            sc.copy(result, device, stream).wait(60)
        if not np.array_equal(result, expected):
            sys.exit(f"wrong bytes in a copy of {nbytes} ({pinned=}, {read=})")


def footprint() -> dict[str, int]:
    deadline = time.monotonic() + 20
    while sc.stats().pending and time.monotonic() < deadline:
        time.sleep(0.01)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {**sc.stats()._asdict(), "resident_bytes": resident}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=5_000_000)
    parser.add_argument("--threads", type=int, default=8)
    arguments = parser.parse_args()
    print(_system.describe_machine())
    streams = [sc.Stream() for _ in range(arguments.threads)]
    count = -(-arguments.copies // (PHASES * COPIES_A_TRIP * len(streams)))
    history = []
    with ThreadPoolExecutor(len(streams)) as pool:
        for phase in range(PHASES):
            seeds = range(phase * len(streams), (phase + 1) * len(streams))
            list(pool.map(trips, [count] * len(streams), streams, seeds))
            history.append(footprint())
            print(history[-1], flush=True)

    # Pools grow to the worst moment so far, so they get some room beyond the warm-up's.
    pinned = sc.settings()["pinned_cache"].value
    room = {"events": 200, "staging_bytes": 128 << 20, "pinned_bytes": pinned}
    room |= {
        "resident_bytes": pinned + (256 << 20),
        "pending": 0,
        "staging_in_use": 0,
        "device_in_use": 0,
    }
    warm, last = history[PHASES // 3], history[-1]
    if grown := [name for name, extra in room.items() if last[name] > warm[name] + extra]:
        sys.exit(f"still growing after the warm-up: {', '.join(grown)}")
    print(f"{count * PHASES * COPIES_A_TRIP * len(streams)} copies, no wrong byte, no growth")
    used, reserved = (each >> 20 for each in peaks.values())
    print(f"device memory peaked at {reserved} MiB reserved, for {used} MiB in use")


if __name__ == "__main__":
    main()
