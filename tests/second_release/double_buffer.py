"""A host producer and a stream consumer share two pinned slots, with no synchronise between them.

Two counters do the talking: the host raises `filled`, and the stream raises `emptied`.
"""

import time

import numpy as np

import streamcopy as sc

MESSAGES, LENGTH = 32, 1024


def main() -> None:
    stream = sc.Stream()
    slots = sc.pinned_empty((2, LENGTH), "int32")
    filled, emptied = sc.pinned_empty((2, 1), "uint32")
    filled[0] = emptied[0] = 0
    received = [sc.device_empty(LENGTH, "int32", stream) for _ in range(MESSAGES)]

    # The consumer's whole job is queued before any data exists.
    for i in range(MESSAGES):
        sc.batch_mem_op([sc.WaitValue(filled, i + 1)], stream)
        sc.copy(received[i], slots[i % 2], stream)
        sc.batch_mem_op([sc.WriteValue(emptied, i + 1)], stream)

    try:
        deadline = time.monotonic() + 30
        for i in range(MESSAGES):
            while int(emptied[0]) < i - 1:  # The slot still has message i - 2.
                if time.monotonic() > deadline:
                    raise TimeoutError("the stream has stopped consuming")
                time.sleep(0)
            sc.host_fence()  # Arm could otherwise reorder a slot's stores with either counter.
            slots[i % 2] = i
            sc.host_fence()
            filled[0] = i + 1
    finally:
        filled[0] = MESSAGES  # Never leave a stream waiting.

    for i, message in enumerate(received):
        np.testing.assert_array_equal(sc.to_host(message), i)
    print(f"{MESSAGES} messages arrived intact")


if __name__ == "__main__":
    main()
