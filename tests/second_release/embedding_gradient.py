"""One SGD step on an embedding table that lives in pinned memory, with a few very common tokens."""

import numpy as np

import streamcopy as sc

VOCABULARY, WIDTH, TOKENS = 5000, 32, 2048


def main() -> None:
    sc.warm_up()  # Loads the kernels now, since loading waits for the GPU.
    stream, random = sc.Stream(), np.random.default_rng(0)
    table = sc.pinned_empty((VOCABULARY, WIDTH), "float32")
    table[:] = random.standard_normal(table.shape)
    tokens = np.minimum(random.zipf(1.2, TOKENS), VOCABULARY) - 1
    steps = -0.01 * random.standard_normal((TOKENS, WIDTH), np.float32)
    expected = table.astype(np.float64)
    np.add.at(expected, tokens, steps)

    # As after a backward pass, the tokens and their steps are on the GPU.
    on_device, index = sc.to_device(steps, stream), sc.to_device(tokens, stream)
    sc.add_rows(table, on_device, stream, dst_index=index).wait()

    np.testing.assert_allclose(table, expected, atol=1e-5)
    print(f"{TOKENS} gradients added")


if __name__ == "__main__":
    main()
