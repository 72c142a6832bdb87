"""A PyTorch input loop that uploads the next batch while the current one is in use.

The loader needs no `pin_memory=True`: a pageable batch is staged, and the call does not wait.
"""

from collections.abc import Iterable, Iterator

import torch

import streamcopy as sc


def prefetch(batches: Iterable[torch.Tensor]) -> Iterator[sc.DeviceArray]:
    side = sc.Stream()
    ready = None
    for batch in batches:
        upcoming = sc.to_device(batch, side)
        if ready is not None:
            yield ready
        ready = upcoming
    if ready is not None:
        yield ready


def as_tensors(arrays: Iterable[sc.DeviceArray]) -> Iterator[torch.Tensor]:
    for array in arrays:
        try:
            yield torch.from_dlpack(array)  # The current stream waits for this upload alone.
        finally:
            # The step that used the tensor is queued by now. Hold the memory until it has run.
            sc.keep_alive(torch.cuda.current_stream(), array)


def main() -> None:
    data = torch.randint(0, 256, (640, 3, 32, 32), dtype=torch.uint8)
    arrays = prefetch(torch.utils.data.DataLoader(data, batch_size=32))
    if torch.cuda.is_available():
        sums = [batch.sum() for batch in as_tensors(arrays)]
    else:  # PyTorch cannot compute on the simulator's memory.
        sums = [sc.to_host(array).sum() for array in arrays]
    assert [int(each) for each in sums] == [int(batch.sum()) for batch in data.split(32)]
    print(f"{len(sums)} batches arrived intact")


if __name__ == "__main__":
    main()
