"""Non-contiguous operands give what NumPy's assignment would, and touch nothing else."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamcopy as sc
from streamcopy.testing import capture, stall
from support import simulator
from support.basics import drain, random_bytes, run_script
from support.memory import KINDS, Memory


def filled(shape, dtype, seed):
    return (
        random_bytes(np.dtype(dtype).itemsize * int(np.prod(shape)), seed)
        .view(dtype)
        .reshape(shape)
    )


@st.composite
def views(draw, shape, may_broadcast):
    """The shape of a base array, and a function that takes a view of `shape` from it."""
    order = draw(st.permutations(range(len(shape))))
    base, cuts = [], []
    for axis in order:
        extent = 1 if may_broadcast and draw(st.integers(0, 5)) == 0 else shape[axis]
        step, margin = draw(st.sampled_from([1, 1, 1, 2, 3])), draw(st.sampled_from([0, 0, 1, 4]))
        base.append(extent * step + 2 * margin)
        cuts.append(slice(margin, margin + extent * step, step))
    flips = tuple(slice(None, None, draw(st.sampled_from([1, 1, -1]))) for _ in shape)

    def select(array):
        view = array[tuple(cuts)].transpose(np.argsort(order))[flips]
        return np.broadcast_to(view, shape) if may_broadcast else view

    return base, select


@given(
    st.data(),
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.sampled_from(["u1", "u2", "u4", "u8", "S3", "S16"]),
    st.sampled_from(KINDS),
    st.sampled_from(KINDS),
    st.booleans(),
)
def test_any_two_views_copy_as_numpy_would(data, shape, dtype, dst_kind, src_kind, now):
    stream = sc.Stream()
    (dst_base, to), (src_base, of) = data.draw(views(shape, False)), data.draw(views(shape, True))
    dst = Memory(dst_kind, filled(dst_base, dtype, 1), stream)
    src = Memory(src_kind, filled(src_base, dtype, 2), stream)
    sc.copy(dst.view(to), src.view(of), stream, read="now" if now else "auto").wait()
    to(dst.model)[...] = of(src.model)
    dst.check()
    assert np.array_equal(sc.to_host(sc.to_device(src.view(of), stream)), of(src.model))


SELECTIONS = {
    "columns": lambda array: array[:, 100:900],
    "transpose": lambda array: array.T,
    "reversed": lambda array: array[::-1, ::-2],
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_large_views_cross_staging_chunks(kind, select, stream):
    memory = Memory(kind, filled((700, 1000), "u4", 1), stream)
    assert np.array_equal(
        sc.to_host(sc.to_device(memory.view(select), stream)), select(memory.model)
    )
    fresh = filled(select(memory.model).shape, "u4", 2)
    sc.copy(memory.view(select), sc.to_device(fresh, stream), stream)
    select(memory.model)[...] = fresh
    memory.check()


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_a_pinned_view_is_read_in_stream_order_without_waiting(select, stream):
    source = sc.pinned_empty((20, 1000), "u4")
    source[:] = 7
    with stall(stream):
        device = sc.to_device(select(source), stream)
        source[:] = 9
    assert np.unique(sc.to_host(device)).tolist() == [9]


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_a_captured_view_is_read_at_each_launch(select, stream):
    source = sc.pinned_empty((20, 1000), "u4")
    with capture(stream) as graph:
        device = sc.to_device(select(source), stream)
    for seed in (1, 2):
        source[:] = filled(source.shape, "u4", seed)
        graph.launch()
        assert np.array_equal(sc.to_host(device), select(source))


def test_columns_of_one_table_do_not_overlap(stream):
    table = Memory("device", filled((50, 4), "u4", 1), stream)
    sc.copy(table.view(lambda t: t[:, 0]), table.view(lambda t: t[:, 2]), stream)
    table.model[:, 0] = table.model[:, 2]
    table.check()


def test_a_strided_memoryview_is_a_source(stream):
    assert sc.to_host(sc.to_device(memoryview(b"abcdef")[::-2], stream)).tobytes() == b"fdb"


@pytest.mark.simulator
def test_a_device_box_takes_one_3d_copy(stream):
    device = Memory("device", filled((6, 7, 8), "u4", 1), stream)
    with simulator.logged() as log:
        sc.to_device(device.view(lambda array: array[1:5, 2:6, 3:7]), stream)
        drain(stream)
    assert (log.queued(), log.sizes("cuMemcpy3DAsync")) == ({"cuMemcpy3DAsync"}, [256])


@pytest.mark.simulator
def test_a_device_layout_that_cannot_be_served_is_refused():
    code = """
        from support.memory import Memory
        device = Memory("device", random_bytes(100_000), None)
        try:
            sc.to_device(device.view(lambda array: array[::-1]))
        except ValueError as error:
            print(error)
    """
    printed = run_script(code, STREAMCOPY_SIM_VERSION=12040)
    assert "would take 100000 driver calls" in printed
    assert "make the views contiguous" in printed


@given(
    st.data(),
    st.sampled_from([(70, 130, 3), (3, 97, 101), (2, 5000, 2), (9, 33, 5, 40), (600, 7, 11)]),
    st.sampled_from(["u1", "u2", "u4", "u8", "S16", "S3"]),
    st.sampled_from([("device", "device"), ("device", "pinned"), ("pinned", "device")]),
)
@settings(max_examples=120)
def test_transpositions_of_many_tiles(data, shape, dtype, kinds):
    stream = sc.Stream()
    sides = []
    for seed, kind in enumerate(kinds):
        order = data.draw(st.permutations(range(len(shape))))
        margin, flip = data.draw(st.sampled_from([(0, 1), (0, 1), (0, -1), (1, 1)]))
        base = [shape[axis] + margin for axis in order]

        def select(array, order=order, flip=flip):
            return array.transpose(np.argsort(order))[tuple(map(slice, shape))][::flip]

        sides.append((Memory(kind, filled(base, dtype, seed), stream), select))
    (dst, to), (src, of) = sides
    sc.copy(dst.view(to), src.view(of), stream).wait(60)
    to(dst.model)[...] = of(src.model)
    dst.check()


@pytest.mark.parametrize("to_planes", [True, False])
@pytest.mark.parametrize("channels", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4"])
def test_pixels_become_planes_and_back(dtype, channels, to_planes, stream):
    crops = [np.s_[:], np.s_[0], np.s_[::-1, 2:, 16:80], np.s_[:, :, 1:65], np.s_[:, :, :70]]
    for crop in [*crops, np.s_[..., ::-1], np.s_[..., 1:]]:
        pixels = Memory("device", filled((3, 40, 96, channels), dtype, 1), stream)
        planes = Memory("device", filled((3, channels, 40, 96), dtype, 2), stream)
        sides = [
            (planes, lambda array, crop=crop: array.transpose(0, 2, 3, 1)[crop]),
            (pixels, lambda array, crop=crop: array[crop]),
        ]
        (dst, to), (src, of) = sides if to_planes else sides[::-1]
        sc.copy(dst.view(to), src.view(of), stream).wait(60)
        to(dst.model)[...] = of(src.model)
        dst.check()


@pytest.mark.simulator
@pytest.mark.parametrize("kind", ["pinned", "pageable"])
@pytest.mark.parametrize("scratch", [True, False])
def test_an_image_crosses_the_link_as_one_range_if_there_is_room(kind, scratch, stream, settled):
    image = Memory(kind, filled((300, 300, 3), "u4", 1), stream)
    planes, back = sc.device_empty((3, 300, 300), "u4", stream), image.real.transpose(2, 0, 1)
    sc.configure(chunk_size="4MiB")
    drain(stream)
    sc.trim()
    ballast = sc.device_empty(sc.stats().device_reserved - sc.stats().device_in_use, stream=stream)
    drain(stream)
    limit = simulator.knob("device_limit" if scratch else "device_bytes")
    with simulator.knobs(device_limit=limit), simulator.logged() as log:
        sc.copy(planes, back)
        drain(stream)
    del ballast
    assert np.array_equal(sc.to_host(planes), back)
    assert "cuMemcpy3DAsync" not in log.queued()
    # Without room, the kernel reads pinned memory itself, and the host packs pageable memory.
    assert sum(log.sizes("piece")) == (back.nbytes if scratch or kind == "pageable" else 0)
    assert ("cuLaunchKernel" in log.queued()) == (scratch or kind == "pinned")


def test_a_view_larger_than_the_scratch_memory_takes_turns(stream, settled):
    table = sc.pinned_empty((1_100_000, 4), "S16")
    table.view("u8")[:] = np.arange(8 * len(table)).reshape(-1, 8)
    before = sc.stats().device_in_use
    with stall(stream):
        column = sc.to_device(table[:, 1], stream)
        assert sc.stats().device_in_use - before <= column.nbytes + (65 << 20)
    assert np.array_equal(sc.to_host(column).view("u8")[::2], 8 * np.arange(len(table)) + 2)


@pytest.mark.parametrize(
    ("run_bytes", "pitch", "up", "down"),
    [
        (16, 32, "kernel", "memcpy_async"),
        (16, 112, "kernel", "memcpy_async"),
        (16, 113, "memcpy_async", "memcpy_async"),
        (112, 112, "kernel", "kernel"),
        (128, 128, "memcpy_async", "memcpy_async"),
    ],
)
def test_the_route_follows_the_pitch_on_the_host(run_bytes, pitch, up, down, stream):
    host = Memory("pinned", filled((8192, pitch), "u1", 1), stream)
    device = Memory("device", filled((8192, 256), "u1", 2), stream)
    for dst, src, api, columns in (
        (device, host, up, np.s_[:run_bytes]),
        (host, device, down, np.s_[-run_bytes:]),
    ):
        views = [each.view(lambda array, at=columns: array[:, at]) for each in (dst, src)]
        assert sc.explain(*views, stream).api == api
        sc.copy(*views, stream).wait(60)
        dst.model[:, columns] = src.model[:, columns]
        dst.check()
