"""`copy_rows` along any axis, with lists of layers and strided rows."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import streamcopy as sc
from streamcopy.testing import capture, stall
from support import simulator
from support.basics import KIB, MIB, let_releases_run, pinned_filled, random_bytes, values_in
from support.memory import KINDS, Foreign, Memory


class Side:
    """An operand of some shape, over memory in any order of axes, as one array or a list."""

    def __init__(self, kind, shape, form, stream, order=None, steps=None, dtype="u2", seed=0):
        separate = form == "separate"
        inner = shape[separate:]
        order = [each - separate for each in order or range(len(shape)) if each >= separate]
        steps = (steps or [1] * len(shape))[separate:]
        whole = [inner[each] * abs(steps[each]) for each in order]
        self.memories = []
        for i in range(shape[0] if separate else 1):
            values = random_bytes(int(np.prod(whole)) * np.dtype(dtype).itemsize, 100 * seed + i)
            self.memories.append(Memory(kind, values.view(dtype).reshape(whole), stream))

        def select(array):
            return array.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]

        if separate:
            self.operand = [each.view(select) for each in self.memories]
            self.models = [select(each.model) for each in self.memories]
            return
        [memory] = self.memories
        self.models = [select(memory.model)[i, ...] for i in range(shape[0])]
        slices = [memory.view(lambda array, i=i: select(array)[i, ...]) for i in range(shape[0])]
        self.operand = slices if form == "slices" else memory.view(select)

    def expect(self, source, axis, to, of):
        stack, before = np.stack(self.models), (slice(None),) * axis
        to, of = (slice(None) if each is None else each for each in (to, of))
        stack[(*before, to)] = np.stack(source.models)[(*before, of)]
        for model, values in zip(self.models, stack, strict=True):
            model[...] = values

    def check(self):
        for each in self.memories:
            each.check()


def both(strategy):
    return st.tuples(strategy, strategy)


@given(
    st.data(),
    st.lists(st.integers(1, 4), min_size=1, max_size=5),
    both(st.sampled_from(KINDS)),
    both(st.sampled_from(["array", "slices", "separate"])),
    both(st.sampled_from([None, "host", "device"])),
    st.sampled_from([None, True, False]),
    st.booleans(),
)
@settings(max_examples=2 * settings().max_examples)
def test_rows_move_as_numpy_would(data, shape, kinds, forms, places, use_kernel, capturing):
    axis = data.draw(st.integers(0, len(shape) - 1))
    whole_layers = axis == 0 and forms != ("array", "array")
    assume(not (use_kernel and "pageable" in kinds))
    on_host = use_kernel is False or "pageable" in kinds or whole_layers
    assume(not (capturing and "device" in places and on_host))
    shape[-1] *= data.draw(st.sampled_from([1, 1, 700])) if axis < len(shape) - 1 else 1
    stream, random = sc.Stream(), np.random.default_rng(shape)
    sides, rows = [], []
    for seed, (kind, form, place) in enumerate(zip(kinds, forms, places, strict=True)):
        own = [each + 2 * (i == axis and bool(place)) for i, each in enumerate(shape)]
        order = data.draw(st.none() | st.permutations(range(len(shape))))
        steps = data.draw(st.none() | st.tuples(*[st.sampled_from([1, 1, 2, -1])] * len(shape)))
        sides.append(Side(kind, own, form, stream, order, steps, seed=seed))
        rows.append(random.choice(own[axis], shape[axis], replace=seed == 1) if place else None)
    to, of = (
        sc.to_device(each, stream) if place == "device" else each
        for each, place in zip(rows, places, strict=True)
    )
    operands = sides[0].operand, sides[1].operand, stream
    options = {"dst_index": to, "src_index": of, "use_kernel": use_kernel}
    options["axis"] = axis - data.draw(st.sampled_from([0, len(shape)]))
    plan = sc.explain_rows(*operands, **options)
    assert use_kernel is None or use_kernel == (plan.api == "kernel")
    with capture(stream) if capturing else nullcontext() as graph:
        sc.copy_rows(*operands, **options)
    if graph:
        graph.launch()
    sides[0].expect(sides[1], axis, *rows)
    sides[0].check()


HOST_LAYOUTS = {
    "layer-first": ("array", [1, 0, 2, 3]),
    "page-first": ("array", [2, 1, 0, 3]),
    "page-first slices": ("slices", [2, 1, 0, 3]),
    "a list of pages": ("separate", [0, 2, 1, 3]),
}


def swap(host, cache, host_rows, gpu_rows, upload, stream):
    sides = [(cache, gpu_rows), (host, host_rows)]
    (dst, to), (src, of) = sides if upload else sides[::-1]
    arguments = dst.operand, src.operand, stream
    options = {"dst_index": to, "src_index": of, "axis": 2}
    plan = sc.explain_rows(*arguments, **options)
    with stall(stream):
        transfer = sc.copy_rows(*arguments, **options)
    transfer.wait(120)
    dst.expect(src, 2, *(None if each is None else sc.to_host(each) for each in (to, of)))
    dst.check()
    return plan


@pytest.mark.parametrize("upload", [True, False])
@pytest.mark.parametrize("slots", ["scattered", "one range", "all"])
@pytest.mark.parametrize("layout", HOST_LAYOUTS)
def test_a_kv_cache_is_swapped_in_each_host_layout(layout, slots, upload, stream):
    random, (form, order) = np.random.default_rng(0), HOST_LAYOUTS[layout]
    cache = Side("device", [16, 2, 50, 4 * KIB], "separate", stream)
    host_shape = [16, 2, 40 if slots == "all" else 160, 4 * KIB]
    host = Side("pinned", host_shape, form, stream, order, seed=1)
    host_rows = {"scattered": 4 * random.permutation(40), "one range": 3 + random.permutation(40)}
    plan = swap(host, cache, host_rows.get(slots), random.permutation(50)[:40], upload, stream)
    long_ranges = slots != "scattered" or layout.startswith("page-first")
    assert (plan.api, "long ranges" in plan.reason) == ("kernel", long_ranges)


@pytest.mark.parametrize("upload", [True, False])
@pytest.mark.parametrize("layout", ["layer-first", "page-first"])
def test_a_swap_larger_than_the_scratch_memory(layout, upload, stream):
    cache = Side("device", [4, 2, 150, 32 * KIB + 1], "separate", stream)
    host = Side(
        "pinned", [4, 2, 150, 32 * KIB + 1], "array", stream, HOST_LAYOUTS[layout][1], seed=1
    )
    rows = np.random.default_rng(0).permutation(150)
    on_gpu = sc.to_device(rows, stream) if upload else rows
    assert "long ranges" in swap(host, cache, None, on_gpu, upload, stream).reason


@pytest.mark.simulator
def test_eighty_layers_take_one_launch_and_one_event(stream):
    cache = [sc.device_empty((2, 8, 64), "f2", stream) for _ in range(80)]
    host = sc.pinned_empty((8, 2, 80, 64), "f2").transpose(2, 1, 0, 3)
    sc.copy_rows(host, cache, dst_index=[0], src_index=[0], axis=2).wait()
    with simulator.logged() as log:
        sc.copy_rows(host, cache, dst_index=[1, 5], src_index=[7, 2], axis=2)
    assert log.queued() == {"cuLaunchKernel"}
    assert [len(log.sizes(each)) for each in ("cuLaunchKernel", "cuEventRecord")] == [1, 1]


def test_layers_may_differ_in_strides_and_in_kind_of_memory(stream):
    values = np.arange(3 * 4 * 5, dtype="i4").reshape(3, 4, 5)
    layers = [sc.to_device(values[0], stream), np.asfortranarray(values[1]), values[2]]
    result = sc.device_empty((3, 2, 5), "i4", stream)
    sc.copy_rows(result, layers, src_index=[3, 0], axis=1)
    assert np.array_equal(sc.to_host(result), values[:, [3, 0]])


def test_a_row_of_plain_bytes_takes_any_dtype(stream):
    values, raw = np.arange(24, dtype="f2").reshape(2, 3, 2, 2), sc.pinned_empty((2, 1, 8))
    sc.copy_rows(raw, sc.to_device_batch(values, stream), src_index=[2], axis=1).wait()
    assert raw.tobytes() == values[:, 2].tobytes()


@pytest.mark.parametrize("axis", [0, 1])
def test_only_the_fields_of_a_record_are_written(axis, stream):
    table = sc.pinned_empty((2, 2), [("x", "i4"), ("y", "i4"), ("z", "i4")])
    table[...] = 1, 2, 3
    fields = table[["x", "z"]]
    source = np.full((2, 2), 9, "i4").astype(fields.dtype)
    sc.copy_rows(list(fields), sc.to_device(source, stream), src_index=[1, 0], axis=axis).wait()
    assert table.tolist() == [[(9, 2, 9)] * 2] * 2


def test_blocks_move_within_a_cache_unless_one_is_both_read_and_written(stream):
    cache = Side("device", [3, 2, 6, 8], "separate", stream)
    sc.copy_rows(cache.operand, cache.operand, stream, dst_index=[0, 1], src_index=[5, 5], axis=2)
    cache.expect(cache, 2, [0, 1], [5, 5])
    for source in cache.operand, cache.operand[::-1]:
        with pytest.raises(ValueError, match="row 1 of src overlaps row 1 of dst"):
            sc.copy_rows(cache.operand, source, stream, dst_index=[0, 1], src_index=[1, 2], axis=2)
    cache.check()


def test_layers_that_interleave_are_told_from_those_that_share_memory(stream):
    host, source = sc.pinned_empty((4, 16)), sc.to_device(np.ones((3, 4, 2), "u1"), stream)
    host[:] = 0
    with pytest.raises(ValueError, match=r"dst\[0\] .* and dst\[2\] .* share memory"):
        sc.copy_rows([host[:, 0:2], host[:, 5:7], host[:, 1:3]], source, axis=1)
    with pytest.raises(ValueError, match=r"dst\[1\] overlaps itself"):
        sc.copy_rows(
            [host[:, :2], Foreign(source.ptr, (4, 2), strides=(1, 1)), host[:, 2:4]], source, axis=1
        )
    sc.copy_rows([host[:, 0:2], host[:, 9:11], host[:, 2:4]], source, axis=1).wait()
    assert np.flatnonzero(host.min(axis=0)).tolist() == [0, 1, 2, 3, 9, 10]
    assert host.sum() == 24


def test_a_list_of_pinned_rows_is_read_during_the_call(stream):
    rows, result = (
        [pinned_filled(4, 1), pinned_filled(4, 2)],
        sc.device_empty((2, 4), stream=stream),
    )
    with stall(stream):
        sc.copy_rows(result, rows, src_index=[1, 0])
        rows[0][:] = rows[1][:] = 9
    assert sc.to_host(result)[:, 0].tolist() == [2, 1]


def test_dropped_layers_are_held(stream):
    result = sc.device_empty((3, 64), stream=stream)
    with stall(stream):
        sc.copy_rows(result, [pinned_filled(64, 7) for _ in range(3)], axis=1)
        let_releases_run()
        reusers = [pinned_filled(64, 9) for _ in range(16)]
    assert (values_in(result), len(reusers)) == ({7}, 16)


@pytest.mark.parametrize("use_kernel", [True, False])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_bad_device_index_skips_its_row_in_every_layer(axis, use_kernel, stream):
    result = sc.to_device_batch(np.zeros((2, 2), "i4"), stream)
    index, source = sc.to_device([1, 2], stream), sc.to_device(np.ones((2, 2), "i4"), stream)
    transfer = sc.copy_rows(result, source, dst_index=index, axis=axis, use_kernel=use_kernel)
    with pytest.raises(IndexError, match="position 1 is out of range"):
        transfer.wait()
    assert np.stack([*map(sc.to_host, result)]).sum(axis=1 - axis).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("axis", "use_kernel", "capturing"),
    [(0, None, False), (0, None, True), (0, False, False), (1, None, False), (1, False, False)],
)
def test_a_repeated_device_index_leaves_whole_rows(axis, use_kernel, capturing, stream):
    count, width = 200, 20 * KIB
    index = np.random.default_rng(0).integers(0, 40, count) * 3
    source = np.broadcast_to(np.arange(1, count + 1, dtype="u1")[:, None], (2, count, width))
    result = np.zeros((2, 120, width), "u1")
    source, result = (sc.to_device(each if axis else each[0], stream) for each in (source, result))
    options = {"dst_index": sc.to_device(index, stream), "axis": axis, "use_kernel": use_kernel}
    sc.keep_alive(stream).wait()
    with capture(stream) if capturing else nullcontext() as graph:
        sc.copy_rows(result, source, stream, **options)
    for _ in range(2 * capturing):
        graph.launch()
    for row, values in enumerate(np.moveaxis(sc.to_host(result), axis, 0)):
        [value] = np.unique(values)
        assert value in (np.flatnonzero(index == row) + 1 if row in index else [0])


@pytest.mark.parametrize("call", ["rows", "layers", "batch"])
@pytest.mark.parametrize("waits", [True, False])
def test_wait_producer_says_whether_a_side_stream_follows_the_compute_stream(call, waits, stream):
    device, host = sc.to_device(np.ones((4, 8), "u1"), stream), pinned_filled((4, 8), 0)
    sc.copy(host, device).wait()
    cache, sides = Foreign.over(device, stream=stream.handle), [sc.Stream() for _ in range(3)]
    copy, explain, dst, src, options = {
        "rows": (sc.copy_rows, sc.explain_rows, host, cache, {}),
        "layers": (sc.copy_rows, sc.explain_rows, [host], [cache], {"axis": 1}),
        "batch": (sc.copy_batch, sc.explain_batch, [host], [cache], {}),
    }[call]
    with stall(stream):
        assert explain(dst, src, sides[0], wait_producer=waits, **options).api != "none"
        # On a GPU, one of them may share a hardware queue with the stalled stream.
        transfers = [copy(dst, src, each, wait_producer=waits, **options) for each in sides]
        for _ in range(20):
            let_releases_run()
        assert any(each.done() for each in transfers) != waits


@pytest.mark.gpu
def test_pytorch_layers_in_a_page_first_pool():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    cache = [torch.randn(2, 64, 16, 8, 64, device="cuda").bfloat16() for _ in range(32)]
    pool = torch.zeros(32, 2, 32, 16, 8, 64, dtype=torch.bfloat16).pin_memory()
    assert pool.nbytes == 32 * MIB
    host, blocks, pages = pool.transpose(0, 2), torch.randperm(64)[:20], torch.randperm(32)[:20]
    sc.copy_rows(host, cache, dst_index=pages, src_index=blocks, axis=2).wait(60)
    assert torch.equal(host[:, :, pages], torch.stack(cache)[:, :, blocks].cpu())
