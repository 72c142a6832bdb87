from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import streamcopy as sc
from streamcopy.testing import capture, stall
from support.basics import pinned_filled, random_bytes
from support.memory import KINDS, Memory

INDEX_FORMS = st.sampled_from(["list", "i1", "u2", ">i4", "i8", "device i4", "device u8", None])


def spell(rows, form, stream):
    if form in (None, "list"):
        return form and rows.tolist()
    if form.startswith("device"):
        return sc.to_device(rows.astype(form.split()[1]), stream)
    return np.repeat(rows, 2).astype(form)[::2]


@given(
    st.tuples(st.sampled_from(KINDS), st.sampled_from(KINDS)),
    st.tuples(INDEX_FORMS, INDEX_FORMS),
    st.tuples(st.sampled_from([0, 3, 16]), st.sampled_from([0, 3, 16])),
    st.integers(0, 20),
    st.sampled_from([0, 1, 24, 4096, 9001]),
    st.sampled_from([None, True, False]),
    st.booleans(),
)
def test_rows_move_as_numpy_would(kinds, forms, margins, count, width, use_kernel, capturing):
    on_device = any(form and form.startswith("device") for form in forms)
    assume(not (use_kernel and "pageable" in kinds))
    assume(not (capturing and on_device and (use_kernel is False or "pageable" in kinds)))
    stream, random = sc.Stream(), np.random.default_rng(count)
    sides, rows = [], []
    for seed, (kind, form, margin) in enumerate(zip(kinds, forms, margins, strict=True)):
        shape = (count + 5 * bool(form), width + margin)
        sides.append(Memory(kind, random_bytes(np.prod(shape), seed).reshape(shape), stream))
        rows.append(random.choice(shape[0], count, replace=seed == 1) if form else np.arange(count))
    dst, src = (each.view(lambda array: array[:, :width]) for each in sides)
    to, of = (spell(*each, stream) for each in zip(rows, forms, strict=True))
    with capture(stream) if capturing else nullcontext() as graph:
        sc.copy_rows(dst, src, stream, dst_index=to, src_index=of, use_kernel=use_kernel)
    if graph:
        graph.launch()
    sides[0].model[rows[0], :width] = sides[1].model[rows[1], :width]
    sides[0].check()


@pytest.fixture
def table(stream):
    return sc.to_device(np.arange(12, dtype="i4").reshape(4, 3), stream)


@pytest.mark.parametrize("use_kernel", [True, False])
@pytest.mark.parametrize("bad", [4, -1, 2**40])
def test_a_bad_device_index_skips_its_row_and_is_reported(bad, use_kernel, table, stream):
    result = sc.to_device(np.full((3, 3), -7, "i4"), stream)
    index = sc.to_device(np.array([3, bad, 0]), stream)
    transfer = sc.copy_rows(result, table, src_index=index, use_kernel=use_kernel)
    with pytest.raises(IndexError, match="position 1 is out of range"):
        transfer.wait()
    assert sc.to_host(result).tolist() == [[9, 10, 11], [-7, -7, -7], [0, 1, 2]]


def test_a_host_index_may_be_reused_and_a_device_index_is_read_in_stream_order(table, stream):
    result = sc.to_device(np.zeros((2, 3), "i4"), stream)
    on_host, on_device = sc.pinned_empty(2, "i8"), sc.to_device(np.array([0, 0]), stream)
    on_host[:] = [1, 0]
    with stall(stream):
        sc.copy(on_device, np.array([2, 3]))
        sc.copy_rows(result, table, dst_index=on_host, src_index=on_device)
        on_host[:] = 99
        del on_device
        reusers = [pinned_filled(256, 255) for _ in range(64)]
    assert sc.to_host(result).tolist() == [[9, 10, 11], [6, 7, 8]]
    assert min(each.min() for each in reusers) == 255


def test_rows_can_move_within_one_array(table):
    sc.copy_rows(table, table, dst_index=[0, 1], src_index=[3, 3])
    assert sc.to_host(table)[:, 0].tolist() == [9, 9, 6, 9]


def test_rows_may_run_backwards_and_have_several_axes(stream):
    source = np.arange(24, dtype="f4").reshape(4, 2, 3)
    device = sc.device_empty((2, 2, 3), "f4", stream)
    sc.copy_rows(device, source[::-1], src_index=(0, 2))
    assert np.array_equal(sc.to_host(device), source[[3, 1]])


def test_the_route_can_be_asked_for(table, stream):
    result, index = sc.device_empty((4, 3), "i4", stream), sc.to_device(np.arange(4), stream)
    assert sc.explain_rows(result, np.zeros((4, 3), "i4")).api == "memcpy_batch_async"
    assert sc.explain_rows(result, table, src_index=[3, 1, 0, 2]).api == "kernel"
    assert sc.explain_rows(result, table, src_index=index).reason == "the index is on the device"
    assert "host waits" in sc.explain_rows(result, table, src_index=index, use_kernel=False).reason


@given(
    st.sampled_from([each for kind in KINDS for each in [("device", kind), (kind, "device")]]),
    st.sampled_from([50, 1000]),
    st.sampled_from([(True, True), (True, False), (False, True)]),
    st.sampled_from([1, 24, 64, 512, 2048]),
    st.sampled_from([0, 3]),
    st.sampled_from([None, True, False]),
)
@settings(max_examples=60)
def test_many_rows_with_host_indices(kinds, gaps, indexed, width, margin, use_kernel):
    sc.configure(chunk_size="64KiB")
    stream, random, count = sc.Stream(), np.random.default_rng(width), 1500
    sides, rows = [], []
    for seed, (kind, has_index) in enumerate(zip(kinds, indexed, strict=True)):
        shape = (count + gaps * has_index, width + margin)
        sides.append(Memory(kind, random_bytes(np.prod(shape), seed).reshape(shape), stream))
        rows.append(random.permutation(shape[0])[:count] if has_index else None)
    dst, src = (each.view(lambda array: array[:, :width]) for each in sides)
    options = {"dst_index": rows[0], "src_index": rows[1], "use_kernel": use_kernel}
    plan = sc.explain_rows(dst, src, stream, **options)
    assert plan.staged == ("pageable" in kinds)
    assert use_kernel is None or use_kernel == (plan.api == "kernel")
    sc.copy_rows(dst, src, stream, **options)
    to, of = (slice(None) if each is None else each for each in rows)
    expected = sides[1].model[of, :width]
    if kinds[1] == "pageable":
        sides[1].real[:] = 0  # It has been read.
    sides[0].model[to, :width] = expected
    if kinds[0] == "pageable":
        assert np.array_equal(sides[0].real, sides[0].model)  # It is complete.
    sides[0].check()


def test_narrow_pinned_rows_take_the_row_kernel_and_are_read_in_stream_order(stream):
    table, device = pinned_filled((4000, 512), 1), sc.device_empty((1000, 512), stream=stream)
    index = np.arange(1000) * 4
    assert sc.explain_rows(device, table, src_index=index).reason == "one launch moves many rows"
    with stall(stream):
        sc.copy_rows(device, table, src_index=index)
        table[::4], index[:] = 2, 1
    assert np.unique(sc.to_host(device)).tolist() == [2]


@pytest.mark.parametrize("upload", [True, False])
@pytest.mark.parametrize(("count", "gaps"), [(1100, 0), (1100, 1), (17_000, 0)])
def test_rows_that_fill_a_pinned_range_cross_the_link_together(count, gaps, upload, stream):
    random, width = np.random.default_rng(count), 4099
    host = Memory("pinned", random_bytes((count + gaps) * width).reshape(-1, width), stream)
    device = Memory("device", random_bytes(count * width, 1).reshape(-1, width), stream)
    host_rows = random.permutation(np.delete(np.arange(count + gaps), [7] * gaps))
    sides = [(device, random.permutation(count)), (host, host_rows)]
    (dst, to), (src, of) = sides if upload else sides[::-1]
    arguments, indices = (dst.real, src.real, stream), {"dst_index": to, "src_index": of}
    assert ("one range" in sc.explain_rows(*arguments, **indices).reason) == (upload or not gaps)
    with stall(stream):
        transfer = sc.copy_rows(*arguments, **indices)
    transfer.wait(120)
    dst.model[to] = src.model[of]
    dst.check()
