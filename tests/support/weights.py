"""Values that compress as a model's weights do."""

import ml_dtypes  # noqa: F401  It gives NumPy bfloat16.
import numpy as np

import streamcopy as sc


def weights(shape, dtype, seed=0):
    return np.random.default_rng(seed).normal(0, 0.05, shape).astype(dtype)


def bits_of(array):
    return sc.to_host(array).tobytes()
