"""Each batch call on any number of 64 B pieces. As a script, it prints one call's peak memory."""

import ctypes
import sys
from functools import partial

import numpy as np

import streamcopy as sc
from shuffles import Shuffle
from soak import footprint
from streamcopy._tools.bench.method import Trial, random_bytes

PIECE_BYTES = 64
# With these, malloc gives nothing back, so what is resident after a call is the call's peak.
HOARDING_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def _gather(arrays):
    rows = np.empty((len(arrays), PIECE_BYTES), np.uint8)
    sc.copy_batch(list(rows), arrays).wait(60)
    return rows


def _copy_batch(count):
    data, stream = random_bytes(count * PIECE_BYTES).reshape(count, -1), sc.Stream()
    dsts = sc.to_device_batch(list(np.zeros_like(data)), stream)
    np.random.default_rng(1).shuffle(dsts)
    call = partial(sc.copy_batch, dsts, list(data), stream)
    return Trial(call, stream.synchronize, lambda _: _gather(dsts), data)


def _to_device_batch(count):
    data, stream = random_bytes(count * PIECE_BYTES).reshape(count, -1), sc.Stream()
    return Trial(partial(sc.to_device_batch, list(data), stream), stream.synchronize, _gather, data)


CALLS = {
    "copy_pointers": lambda count: Shuffle("device", count, PIECE_BYTES).pointers(),
    "copy_rows": lambda count: Shuffle("device", count, PIECE_BYTES).rows(),
    "copy_batch": _copy_batch,
    "to_device_batch": _to_device_batch,
}


def main():
    name, count = sys.argv[1], int(sys.argv[2])
    sc.warm_up()
    CALLS[name](100).run(1)
    trial = CALLS[name](count)
    footprint()  # Waits until the set-up's operands are released.
    ctypes.CDLL(None).malloc_trim(0)
    before = footprint()["resident_bytes"]
    result = trial.call()
    trial.drain()
    peak = footprint()["resident_bytes"]
    if not np.array_equal(trial.fetch(result), trial.expected):
        sys.exit("wrong bytes")
    print(peak - before)


if __name__ == "__main__":
    main()
