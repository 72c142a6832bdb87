"""A block manager that swaps sequences' KV-cache blocks between the GPU and pinned memory.

The GPU has one `[2, blocks, ...]` array for each layer. The host pool is page-first, so that a
block of all layers is one range there, which the copy engines move beside the decode loop.
"""

import numpy as np

import streamcopy as sc

LAYERS, GPU_BLOCKS, HOST_PAGES = 8, 48, 64
BLOCK = (16, 4, 32)  # Tokens, heads, head size.


class BlockManager:
    def __init__(self) -> None:
        self.compute, self.side = sc.Stream(), sc.Stream()
        shape = (2, GPU_BLOCKS, *BLOCK)
        self.cache = [sc.device_empty(shape, "float16", self.compute) for _ in range(LAYERS)]
        pool = sc.pinned_empty((HOST_PAGES, 2, LAYERS, *BLOCK), "float16")
        # As [layers, 2, pages, ...]. For a layer-first [2, layers, pages, ...], swap axes 0 and 1.
        self.pool = pool.swapaxes(0, 2)
        self.free_blocks, self.free_pages = list(range(GPU_BLOCKS)), list(range(HOST_PAGES))
        self.leaving: list[tuple[sc.Transfer, list[int]]] = []

    def allocate(self, count: int) -> list[int]:
        """A block is free only once its copy to the host has read it."""
        while len(self.free_blocks) < count:
            transfer, blocks = self.leaving.pop(0)
            transfer.wait()
            self.free_blocks += blocks
        return [self.free_blocks.pop() for _ in range(count)]

    def swap_out(self, blocks: list[int]) -> list[int]:
        """The caller has seen the sequence's last step end, so this waits for no other step."""
        pages = [self.free_pages.pop() for _ in blocks]
        transfer = self._copy(self.pool, self.cache, pages, blocks)
        self.leaving.append((transfer, blocks))
        return pages

    def swap_in(self, pages: list[int]) -> tuple[list[int], sc.Transfer]:
        """The sequence can be scheduled again once the transfer is done."""
        blocks = self.allocate(len(pages))
        self.free_pages += pages  # Their next write comes later on the same stream.
        return blocks, self._copy(self.cache, self.pool, blocks, pages)

    def _copy(self, dst: object, src: object, to: list[int], of: list[int]) -> sc.Transfer:
        return sc.copy_rows(
            dst, src, self.side, dst_index=to, src_index=of, axis=2, wait_producer=False
        )


def main() -> None:
    sc.warm_up()  # Loads the kernel now, since loading waits for the GPU.
    manager, random = BlockManager(), np.random.default_rng(0)
    swapped = []
    for _ in range(3):  # Together they do not fit on the GPU.
        values = random.standard_normal((LAYERS, 2, 20, *BLOCK)).astype("float16")
        blocks = manager.allocate(20)
        sc.copy_rows(manager.cache, values, manager.compute, dst_index=blocks, axis=2).wait()
        swapped.append((manager.swap_out(blocks), values))

    for pages, values in swapped:
        blocks, transfer = manager.swap_in(pages)
        transfer.wait()
        restored = np.empty_like(values)
        sc.copy_rows(restored, manager.cache, manager.compute, src_index=blocks, axis=2)
        np.testing.assert_array_equal(restored, values)
        manager.free_blocks += blocks
    print(f"{len(swapped)} sequences swapped out and back, intact")


if __name__ == "__main__":
    main()
