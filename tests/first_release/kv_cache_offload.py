"""Swap a sequence's KV-cache pages out to pinned memory, and back into other device pages."""

import numpy as np

import streamcopy as sc

PAGES, SEQUENCE_PAGES = 512, 96
PAGE = (2, 16, 64)  # Keys and values, tokens, head size: 4 KiB of float16.


def main() -> None:
    sc.warm_up()  # Loads the kernel now, since loading waits for the GPU.
    stream = sc.Stream()
    random = np.random.default_rng(0)
    contents = random.standard_normal((PAGES, *PAGE)).astype("float16")
    cache = sc.to_device(contents, stream)
    swap = sc.pinned_empty((SEQUENCE_PAGES, *PAGE), "float16")
    old_pages, new_pages = random.choice(PAGES, (2, SEQUENCE_PAGES), replace=False)

    sc.copy_rows(swap, cache, stream, src_index=old_pages)
    # Later work on this stream may reuse the old pages at once. The host waits for nothing.
    sc.copy_rows(cache, np.zeros_like(swap), stream, dst_index=old_pages)
    sc.copy_rows(cache, swap, stream, dst_index=new_pages)

    np.testing.assert_array_equal(sc.to_host(cache)[new_pages], contents[old_pages])
    print(f"{SEQUENCE_PAGES} pages restored intact")


if __name__ == "__main__":
    main()
