from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamcopy as sc
from streamcopy import _system
from streamcopy.testing import capture, stall
from support import simulator
from support.basics import MIB, let_releases_run, pinned_filled, random_bytes, run_script
from support.memory import KINDS, Foreign, Memory

BF16 = np.dtype(ml_dtypes.bfloat16)
FAST = [np.dtype("f4"), np.dtype("f2"), BF16]
DTYPES = [*FAST, np.dtype("f8"), np.dtype("i4"), np.dtype("i8")]
ROUTES = {"grouped": 1, "bulk reduce": 2, "vector atomics": 3, "scalar atomics": 4}
INDEX_FORMS = ["list", "u1", ">i4", "device i8", "device i4", "device u4", "device i2", "strided"]

each_route = pytest.mark.parametrize("route", ROUTES)


def route_of(*arguments, **options):
    return sc.explain_add(*arguments, **options).reason.partition(":")[0]


def spell(rows, form, stream):
    if form == "list":
        return rows.tolist()
    if form == "strided":
        whole = sc.to_device(np.repeat(rows[::-1], 2).astype("i8"), stream)
        last = whole.ptr + max(whole.nbytes - 8, 0)
        return Foreign(last, rows.shape, "<i8", owner=whole, strides=(-16,))
    if form.startswith("device"):
        return sc.to_device(rows.astype(form.split()[1]), stream)
    return rows.astype(form)


class Table:
    """Rows at any offset and pitch, between guard bytes."""

    def __init__(self, kind, values, offset, gap, stream):
        self.shape, self.dtype, self.offset = values.shape, values.dtype, 64 + offset
        self.strides = values.shape[1] * values.itemsize + gap, values.itemsize
        whole = random_bytes(self.offset + len(values) * self.strides[0] + 64)
        self.rows_in(whole)[...] = values
        self.memory = Memory(kind, whole, stream)
        if kind == "device":
            self.operand = self.memory.view(self.rows_in)
            self.operand.dtype = self.dtype
        else:
            self.operand = self.rows_in(self.memory.real)

    def rows_in(self, whole):
        return np.ndarray(self.shape, self.dtype, whole, self.offset, self.strides)

    def check(self, expected):
        self.rows_in(self.memory.model)[...] = expected
        self.memory.check()


def added(dst, src, to, of=slice(None)):
    total = dst.astype("f8")
    np.add.at(total, to, src[of].astype("f8"))
    return total


def run(dst, src, index, stream, **options):
    table = sc.to_device(dst, stream)
    on_device = sc.to_device(src, stream), sc.to_device(np.asarray(index), stream)
    sc.add_rows(table, on_device[0], dst_index=on_device[1], **options).wait(120)
    return sc.to_host(table)


PLACES = st.sampled_from([(0, 0), (0, 0), (0, 16), (16, 32), (4, 0), (8, 8), (2, 4), (1, 3)])


@each_route
@given(
    st.sampled_from(DTYPES + FAST),
    st.tuples(st.sampled_from(["device", "device", "pinned"]), st.sampled_from(KINDS)),
    st.tuples(st.sampled_from(INDEX_FORMS), st.sampled_from([None, None, *INDEX_FORMS])),
    st.tuples(PLACES, PLACES),
    st.tuples(st.integers(0, 80), st.sampled_from([1, 2, 7, 200])),
    st.sampled_from([0, 1, 3, 8, 16, 33, 40, 128, 264]),
    st.booleans(),
)
def test_small_integers_add_up_exactly(route, dtype, kinds, forms, places, counts, width, captured):
    sc.configure(add_route=ROUTES[route])
    (count, dst_rows), stream = counts, sc.Stream()
    random = np.random.default_rng([count, width])
    src_rows = 50 if forms[1] else count
    before = random.integers(1, 9, (dst_rows, width)).astype(dtype)
    values = random.integers(-3, 4, (src_rows, width)).astype(dtype)
    to = random.integers(dst_rows, size=count)
    of = random.integers(src_rows, size=count) if forms[1] else np.arange(count)
    dst = Table(kinds[0], before, *places[0], stream)
    src = Table(kinds[1], values, *places[1], stream)
    indices = spell(to, forms[0], stream), forms[1] and spell(of, forms[1], stream)
    with capture(stream) if captured else nullcontext() as graph:
        sc.add_rows(dst.operand, src.operand, stream, dst_index=indices[0], src_index=indices[1])
    if graph:
        graph.launch()
    dst.check(added(before, values, to, of))
    src.check(values)


@each_route
@pytest.mark.parametrize("dtype", FAST, ids=str)
def test_a_forced_route_is_taken_and_loses_no_row_where_all_meet(route, dtype, stream):
    sc.configure(add_route=ROUTES[route])
    dst, src = np.zeros((2, 8), dtype), np.ones((500, 8), dtype)
    index = np.arange(500) % 2
    on_device = [sc.to_device(each, stream) for each in (dst, src)]
    assert route_of(*on_device, dst_index=index) == route
    assert run(dst, src, index, stream).tolist() == [[250] * 8] * 2


@each_route
def test_more_rows_than_the_gpu_takes_at_once(route, stream):
    sc.configure(add_route=ROUTES[route])
    random, count = np.random.default_rng(0), 1500 * _system.device().multiprocessors
    dst, src = np.ones((500, 64), "f4"), random.integers(-9, 9, (count, 64)).astype("f4")
    index = random.integers(500, size=count)
    assert np.array_equal(run(dst, src, index, stream), added(dst, src, index))


@pytest.mark.parametrize("dst_rows", [1, 33, 1024, 1025, 70_000, 1_100_000])
@pytest.mark.parametrize("count", [4096, 4097, 70_001])
def test_grouping_spans_tiles_passes_and_levels(dst_rows, count, stream):
    random = np.random.default_rng(count)
    index = random.integers(dst_rows, size=count)
    index[random.random(count) < 0.4] = dst_rows - 1
    dst, src = np.ones((dst_rows, 1), "i4"), random.integers(-99, 99, (count, 1), "i4")
    assert np.array_equal(run(dst, src, index, stream, deterministic=True), added(dst, src, index))


@pytest.mark.parametrize("dtype", [*FAST, np.dtype("f8")], ids=str)
def test_a_deterministic_sum_repeats_and_is_rounded_once(dtype, stream):
    sc.configure(add_route=ROUTES["scalar atomics"])  # It yields to the promise.
    random = np.random.default_rng(0)
    dst, src = (random.random((rows, 8)).astype(dtype) for rows in (40, 5000))
    index = np.minimum(random.zipf(1.5, 5000), 40) - 1
    first, second = (run(dst, src, index, stream, deterministic=True) for _ in range(2))
    assert first.tobytes() == second.tobytes()
    one_rounding = float(ml_dtypes.finfo(dtype).eps) / 2
    summing = 1e-14 if dtype == "f8" else 1e-6
    np.testing.assert_allclose(first.astype("f8"), added(dst, src, index), one_rounding + summing)


@pytest.mark.parametrize("hot", [False, True])
@pytest.mark.parametrize("on_device", [False, True])
def test_hot_rows_are_grouped_by_default(hot, on_device, stream):
    count = 40_000
    rows = np.where(hot & (np.arange(count) % 4 == 0), 1, np.arange(count))
    dst = sc.to_device(np.zeros((count, 8), BF16), stream)
    src = sc.to_device(np.ones((count, 8), BF16), stream)
    index = sc.to_device(rows, stream) if on_device else rows
    plan = sc.explain_add(dst, src, dst_index=index)
    assert plan.reason.startswith("grouped: the index has hot rows") == (hot and not on_device)
    assert ("if the GPU finds hot rows" in plan.reason) == on_device
    with stall(stream):  # The host does not wait to find out.
        sc.add_rows(dst, src, dst_index=index)
    expected = np.bincount(rows, minlength=count).astype("f4").astype(BF16)  # Atomics stop at 256.
    assert np.array_equal(sc.to_host(dst), np.repeat(expected[:, None], 8, axis=1))


@each_route
@pytest.mark.parametrize("dtype", FAST, ids=str)
def test_special_values(route, dtype, stream):
    sc.configure(add_route=ROUTES[route])
    inf, nan, tiny = np.inf, np.nan, float(ml_dtypes.finfo(dtype).smallest_subnormal)
    big = float(ml_dtypes.finfo(dtype).max)
    dst = np.array([[1, 1, inf, nan, big, -0.0, 0, tiny]], dtype)
    src = np.array([[nan, inf, -inf, 1, big, -0.0, -0.0, tiny]], dtype)
    result = run(dst, src, [0], stream)[0].astype("f8")
    np.testing.assert_array_equal(result[:7], [nan, inf, nan, nan, inf, 0, 0])
    assert np.signbit(result[5:7]).tolist() == [True, False]
    allowed = {2 * tiny}
    if dtype == "f4" and route != "grouped":
        allowed = {0} if route.endswith("atomics") else {0, 2 * tiny}  # Hopper keeps them anyway.
    assert result[7] in allowed


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_integers_wrap(dtype, deterministic, stream):
    limits = np.iinfo(dtype)
    dst, src = np.array([limits.max], dtype), np.array([1, 2], dtype)
    assert run(dst, src, [0, 0], stream, deterministic=deterministic).tolist() == [limits.min + 2]


@each_route
@pytest.mark.parametrize("side", ["dst_index", "src_index"])
@pytest.mark.parametrize("bad", [3, -1, 2**32])
def test_a_bad_device_index_skips_its_row_and_is_reported(route, side, bad, stream):
    sc.configure(add_route=ROUTES[route])
    dst = sc.to_device(np.zeros((3, 4), "f4"), stream)
    src = np.repeat(np.array([[1], [2], [4]], "f4"), 4, axis=1)
    indices = {"dst_index": [0, 1, 2], side: sc.to_device(np.array([0, bad, 2]), stream)}
    with pytest.raises(IndexError, match="position 1 is out of range"):
        sc.add_rows(dst, src, **indices).wait()
    assert sc.to_host(dst)[:, 0].tolist() == [1, 0, 4]


def test_a_device_index_into_no_rows_is_reported(stream):
    dst, index = sc.device_empty((0, 4), "f4", stream), sc.to_device(np.array([0]), stream)
    with pytest.raises(IndexError, match="position 0"):
        sc.add_rows(dst, np.ones((1, 4), "f4"), dst_index=index).wait()


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"dst": np.zeros((4, 2), "f4")}, ValueError, "dst is in pageable memory"),
        ({"dst": np.zeros((4, 2), "i2")}, TypeError, "dst has dtype int16, which add_rows cannot"),
        ({"dst": np.zeros((4, 2), ">f4")}, TypeError, "dst has dtype >f4"),
        ({"src": np.ones((2, 2))}, TypeError, "src has dtype float64 but dst has float32"),
        ({"src": np.ones((2, 8), "u1")}, TypeError, "src has dtype uint8 but dst has float32"),
        ({"src": np.ones((2, 3), "f4")}, ValueError, r"a row of src has shape \(3,\)"),
        ({"src": np.ones((2, 4), "f4")[:, ::2]}, ValueError, "rows of src are not contiguous"),
        ({"dst_index": [0, 4]}, IndexError, r"dst_index\[1\] is 4 but dst has 4 rows"),
        ({"dst_index": [-1, 0]}, IndexError, r"dst_index\[0\] is -1"),
        ({"dst_index": [0]}, ValueError, "dst_index gives 1 rows but src gives 2"),
        ({"dst_index": [0.5, 1]}, TypeError, "dst_index"),
        ({"src_index": [0, 2]}, IndexError, r"src_index\[1\] is 2"),
        ({"deterministic": 1}, TypeError, "deterministic has 1"),
    ],
)
@pytest.mark.parametrize("function", [sc.add_rows, sc.explain_add])
def test_bad_input_is_named_and_adds_nothing(function, change, error, text, stream):
    dst = sc.to_device(np.zeros((4, 2), "f4"), stream)
    with pytest.raises(error, match=text):
        function(**{"dst": dst, "src": np.ones((2, 2), "f4"), "dst_index": [0, 1], **change})
    assert not sc.to_host(dst).any()


def test_the_index_is_required(stream):
    with pytest.raises(TypeError, match="dst_index is missing"):
        sc.add_rows(sc.device_empty(2, "f4", stream), np.ones(2, "f4"))


@given(*[st.tuples(st.integers(0, 40), st.integers(1, 5), st.sampled_from([2, 3, 4, 6, -4]))] * 2)
def test_a_source_is_refused_exactly_if_it_shares_a_byte(one, other):
    memory, cells = sc.pinned_empty(100, "i4"), np.arange(100)
    memory[:] = 1

    def rows(array, first, count, step):
        return np.lib.stride_tricks.sliding_window_view(array, 2, writeable=True)[
            20 + first :: step
        ][:count]

    dst, src = rows(memory, *one), rows(memory, *other)
    shared = np.intersect1d(rows(cells, *one), rows(cells, *other)).size > 0
    with pytest.raises(ValueError, match="src overlaps dst") if shared else nullcontext():
        assert sc.explain_add(dst, src, dst_index=[0] * len(src)).api == "kernel"


def test_an_index_inside_the_destination_is_refused(stream):
    both = sc.to_device(np.zeros(2, "i8"), stream)
    with pytest.raises(ValueError, match="dst_index overlaps dst"):
        sc.add_rows(both, np.ones(2, "i8"), dst_index=both)


def test_the_plan_says_why_each_route_declined(stream):
    def reason(dtype, width, offset=0, kind="device", **options):
        dst = Table(kind, np.zeros((2, width), dtype), offset, 0, stream).operand
        return sc.explain_add(dst, np.ones((1, width), dtype), dst_index=[1], **options).reason

    small = "not grouped, as the call is too small to repay a sort"
    sc.configure(use_bulk_reduce=True)
    assert reason("f4", 64) == f"bulk reduce: both sides are aligned to 16 bytes; {small}"
    assert reason("f4", 64, 4) == (
        f"vector atomics: src is aligned to 16 bytes, and dst to 4; {small}; "
        "not bulk reduce, as dst is not aligned to 16 bytes"
    )
    assert reason("f2", 64, 2).endswith("not vector atomics, as dst is not aligned to 4 bytes")
    assert reason("f4", 3).endswith("not vector atomics, as a row is no multiple of 16 bytes")
    assert reason("i8", 64).startswith("scalar atomics: ")
    assert reason("f4", 64, 1) == "grouped: dst is not aligned to its elements"
    assert reason("f4", 64, kind="pinned") == "grouped: dst is in pinned memory"
    assert reason("f4", 64, deterministic=True) == "grouped: the call is deterministic"
    assert reason("f4", 0) == "none: there is nothing to add"
    sc.configure(use_bulk_reduce=False)
    assert reason("f4", 64).endswith("not bulk reduce, as use_bulk_reduce is off")


@pytest.mark.parametrize("deterministic", [False, True])
def test_operands_may_be_dropped_or_reused_behind_a_stall(deterministic, stream):
    dst = sc.to_device(np.zeros((2, 64), "i4"), stream)
    pageable, index = np.full((2, 64), 1, "i4"), np.array([0, 0])
    pinned = pinned_filled(512, 0).view("i4").reshape(2, 64)
    pinned[:] = 10
    with stall(stream):
        on_device = sc.to_device(np.full((2, 64), 100, "i4"), stream)
        for src in (pageable, pinned, on_device):
            sc.add_rows(dst, src, dst_index=index, deterministic=deterministic)
        pageable[:], index[:] = 7, 1
        del src, pinned, on_device
        let_releases_run()
        reusers = [pinned_filled(512, 255) for _ in range(32)]
    assert sc.to_host(dst)[:, 0].tolist() == [222, 0]
    assert min(each.min() for each in reusers) == 255


def test_after_warm_up_no_first_launch_waits_for_the_gpu():
    script = """
    sc.warm_up()
    stream = sc.Stream()
    dst, src = (sc.to_device(np.ones((64, 64), "f4"), stream) for _ in range(2))
    with stall(stream, 5):
        for route in range(1, 5):
            sc.configure(add_route=route)
            sc.add_rows(dst, src, dst_index=range(64))
    print(sc.to_host(dst).min())
    """
    assert run_script(script) == "5.0"


def test_adding_takes_its_turn_among_other_streams_calls(stream, other):
    dst, src = (sc.to_device(np.zeros((1, 4), "f4"), stream) for _ in range(2))
    with stall(stream):
        sc.copy(src, np.full((1, 4), 2, "f4"), stream)
        sc.copy(dst, np.full((1, 4), 5, "f4"), stream)
        sc.add_rows(dst, src, other, dst_index=[0])
        sc.copy(src, np.full((1, 4), 90, "f4"), stream)
    assert sc.to_host(dst, stream).tolist() == [[7] * 4]


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_graph_adds_at_each_launch_what_the_source_then_holds(deterministic, stream):
    dst, src = sc.to_device(np.zeros((3, 4), "f4"), stream), np.ones((100, 4), "f4")
    stream.synchronize()
    with capture(stream) as graph:
        sc.add_rows(dst, src, dst_index=[2] * 100, deterministic=deterministic)
    for value in (1, 10):
        src[:] = value
        let_releases_run()
        graph.launch()
        stream.synchronize()
    assert sc.to_host(dst)[:, 0].tolist() == [0, 0, 1100]


def test_scratch_memory_follows_the_rows_and_comes_back(stream, settled):
    dst = sc.to_device(np.zeros((1 << 20, 1), "f4"), stream)
    src, index = (sc.to_device(np.ones(20_000, each), stream) for each in ("f4", "i8"))
    src = Foreign(src.ptr, (20_000, 1), "<f4", owner=src)
    before = sc.stats().device_in_use
    with stall(stream):
        for _ in range(5):
            sc.add_rows(dst, src, stream, dst_index=index, deterministic=True)
        assert sc.stats().device_in_use - before <= 20 * 20_000
    stream.synchronize()
    let_releases_run()
    assert sc.stats().device_in_use <= before


@pytest.mark.simulator
def test_without_scratch_memory_only_a_call_that_needs_it_fails(stream, settled):
    dst, src = (sc.to_device(np.ones((rows, 4), "f4"), stream) for rows in (2, 200_000))
    index = sc.to_device(np.zeros(200_000, "i8"), stream)
    stream.synchronize()
    sc.trim()
    with simulator.knobs(device_limit=simulator.knob("device_bytes") + MIB):
        with pytest.raises(MemoryError):
            sc.add_rows(dst, src, dst_index=index, deterministic=True)
        sc.add_rows(dst, src, dst_index=index)
    assert sc.to_host(dst)[:, 0].tolist() == [200_001, 1]


@pytest.mark.simulator
def test_an_older_gpu_gets_the_routes_that_it_has():
    script = """
    for dtype in ("float32", "float16", "bfloat16"):
        dst = sc.pinned_empty((1, 256), dtype)
        dst[:] = 1
        dst, src = sc.to_device(dst), sc.to_device(np.repeat(dst, 3, axis=0))
        sc.add_rows(dst, src, dst_index=[0, 0, 0])
        print(sc.explain_add(dst, src, dst_index=[0] * 3).reason[:6], sc.to_host(dst).min())
    """
    printed = run_script(script, STREAMCOPY_SIM_COMPUTE_MAJOR=8)
    assert printed.split() == ["vector", "4.0", "vector", "4.0", "scalar", "4"]


@pytest.mark.simulator
def test_a_source_and_an_index_on_another_gpu_are_fetched():
    script = """
    here, there = sc.Stream(0), sc.Stream(1)
    dst = sc.to_device(np.zeros(2, "f4"), here)
    src, index = sc.to_device(np.ones(3, "f4"), there), sc.to_device(np.array([1, 1, 0]), there)
    sc.add_rows(dst, src, dst_index=index)
    print(sc.to_host(dst))
    try:
        sc.add_rows(dst, src, there, dst_index=index)
    except ValueError as error:
        print(error)
    """
    assert run_script(script, STREAMCOPY_SIM_DEVICES=2).splitlines() == [
        "[1. 2.]",
        "dst is on device 0 but the stream on device 1; pass a stream of dst's device",
    ]
