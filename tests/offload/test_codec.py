"""`stash(compress=True)` loses no bit, and shrinks what it can."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamcopy as sc
from support import simulator
from support.basics import KIB, MIB, random_bytes, run_script
from support.weights import bits_of, weights

TILE, BLOCK = 1024, 16 * 1024
coded_types = pytest.mark.parametrize("dtype", ["bfloat16", "float32"])


def with_exponents(exponents, dtype, seed=0):
    """Their other bits are random."""
    bits = random_bytes(4 * len(exponents), seed).view("u4") & ~np.uint32(0xFF << 23)
    bits |= np.asarray(exponents, "u4") << 23
    return (bits if dtype == "float32" else (bits >> 16).astype("u2")).view(dtype)


def share_kept(*arrays):
    """Checks that they come back."""
    with sc.stash([*map(sc.to_device, arrays)], compress=True) as kept:
        assert [*map(bits_of, kept.restore().result())] == [each.tobytes() for each in arrays]
        return kept.host_nbytes / kept.nbytes


@pytest.mark.parametrize("shuffled", [False, True])
def test_every_bfloat16_comes_back(shuffled):
    bits = np.arange(1 << 16, dtype="u2")
    if shuffled:  # Each is then likely to be an escape.
        bits = np.random.default_rng(0).permutation(np.concatenate([bits, 0 * bits, 0 * bits]))
    assert share_kept(bits.view("bfloat16")) < 0.9


@coded_types
@pytest.mark.parametrize("exponent", [0, 3, 127, 252, 255])
def test_zeros_denormals_infinities_and_nans_keep_their_bits(exponent, dtype):
    assert share_kept(with_exponents([exponent] * 2 * BLOCK, dtype)) < 0.85


STRETCHES = st.tuples(
    st.integers(1, 20 * TILE),
    st.integers(0, 255),
    st.integers(1, 12),
    st.sampled_from([0, 0.001, 0.03, 0.5, 0.62, 0.63, 1]),
)
SOURCES = st.tuples(
    st.sampled_from(["bfloat16", "float32"]), st.lists(STRETCHES, min_size=1, max_size=3)
)


@given(st.lists(SOURCES, min_size=1, max_size=2), st.integers(0, 99))
def test_any_mix_of_exponents_comes_back(sources, seed):
    random = np.random.default_rng(seed)

    def stretch(count, first, width, strays):
        near = (first + random.integers(width, size=count)) % 256
        return np.where(random.random(count) < strays, random.integers(256, size=count), near)

    def array(dtype, stretches):
        exponents = np.concatenate([stretch(*each) for each in stretches])
        least = 64 * KIB // np.dtype(dtype).itemsize
        return with_exponents(np.pad(exponents, (max(least - len(exponents), 0), 0)), dtype, seed)

    assert share_kept(*(array(*each) for each in sources)) < 1.01


@pytest.mark.parametrize(("dtype", "share"), [("bfloat16", 0.71), ("float32", 0.86)])
def test_weights_shrink(dtype, share):
    assert share - 0.02 < share_kept(weights(5 * BLOCK + 3 * TILE + 7, dtype)) < share


@coded_types
def test_each_row_may_have_its_own_scale_and_outliers(dtype):
    rows = weights((32, TILE), "float32") * 2.0 ** np.arange(-64, 64, 4, dtype="f4")[:, None]
    rows[:, 0] = np.inf
    assert share_kept(rows.astype(dtype)) < 0.86


@coded_types
def test_what_does_not_shrink_is_kept_raw(dtype):
    noise = random_bytes(8 * BLOCK).view(dtype)
    assert share_kept(noise) == 1
    half = np.concatenate([noise, weights(len(noise), dtype)])
    assert share_kept(half) == pytest.approx(0.855 if dtype == "bfloat16" else 0.928, abs=0.005)


@pytest.mark.parametrize(
    "dtype", ["float16", "float64", "float8_e4m3fn", "int32", "uint16", "complex64", ">f4"]
)
def test_other_types_are_kept_as_they_are(dtype):
    assert share_kept(random_bytes(128 * KIB).view(dtype), np.ones(1 << 16, dtype)) == 1


def test_many_arrays_of_both_types_share_chunks():
    kinds = [("bfloat16", 2 * BLOCK + 5), ("float32", BLOCK + TILE), ("float32", 9), ("u1", 0)]
    arrays = [weights(size, dtype, seed) for seed in range(26) for dtype, size in kinds]
    assert share_kept(*arrays) < 0.8


@pytest.mark.gpu
@coded_types
def test_an_array_may_span_chunks_and_pinned_parts(dtype):
    values = np.tile(weights(MIB + 1, dtype), 1200 // np.dtype(dtype).itemsize)
    assert share_kept(values, values[: 50 * MIB]) < 0.86


@pytest.mark.simulator
def test_a_small_or_random_array_takes_no_kernel_to_restore():
    kept = sc.stash([weights(100, "f4"), random_bytes(64 * KIB).view("f4")], compress=True)
    with simulator.logged() as log:
        kept.restore().wait(60)
    assert "cuLaunchKernel" not in log.queued()


@pytest.mark.simulator
def test_a_driver_without_the_kernels_keeps_all_raw():
    run_script(
        """
        from support.weights import bits_of, weights
        kept = sc.stash(values := weights(64 * KIB, "bfloat16"), compress=True)
        assert kept.host_nbytes == kept.nbytes
        assert bits_of(kept.restore().result()) == values.tobytes()
        """,
        STREAMCOPY_SIM_VERSION=12040,
    )
