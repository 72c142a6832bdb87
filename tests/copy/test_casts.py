"""`cast=True`, against PyTorch's values."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamcopy as sc
from streamcopy.testing import capture, stall
from support import simulator
from support.basics import MIB, drain, random_bytes, run_script
from support.memory import Foreign

FLOATS = [np.dtype(each) for each in ("f8", "f4", "f2", ml_dtypes.bfloat16)]
PAIRS = [(dst, src) for dst in FLOATS for src in [*FLOATS, np.dtype("u1")] if dst != src]
PLACES = ["pageable", "pinned", "device"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def hard_values(dtype):
    """Every pattern of a narrow type. Of a wide one, each near a tie between two narrow values."""
    if dtype.itemsize <= 2:
        return np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    found = [random_bytes(1 << 16).view(dtype)]
    for narrow in FLOATS[2:]:
        steps = hard_values(narrow).astype("f8")
        middles = np.append((steps[1:] + steps[:-1])[::7] / 2, [65520, -0.0, np.inf]).astype(dtype)
        found += [np.nextafter(middles, -np.inf), middles, np.nextafter(middles, np.inf)]
    return np.concatenate(found)


def rounded(values, dtype):
    return values.astype("f4").astype(dtype)


def assert_same_values(found, expected):
    is_nan = np.isnan(expected.astype("f8"))
    assert np.array_equal(np.isnan(found.astype("f8")), is_nan)
    assert found[~is_nan].tobytes() == expected[~is_nan].tobytes()


def placed(values, place):
    if place == "device":
        return sc.to_device(values)
    result = (sc.pinned_empty if place == "pinned" else np.empty)(values.shape, values.dtype)
    result[...] = values
    return result


@pytest.mark.parametrize("by_fours", [False, True])
@pytest.mark.parametrize(("dst", "src"), PAIRS, ids=str)
def test_values_are_pytorchs_bit_for_bit(dst, src, by_fours, stream):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    values = hard_values(src)
    values = values[: len(values) // 4 * 4 - (not by_fours)]
    sc.copy(device := sc.device_empty(values.shape, dst, stream), values, cast=True)
    tensor = sc.to_host(values, like="torch")
    for where in {"cpu", "cuda" if torch.cuda.is_available() else "cpu"}:
        expected = sc.to_host(tensor.to(where).to(getattr(torch, dst.name)))
        assert_same_values(sc.to_host(device), expected)


@pytest.mark.parametrize(("dst_place", "src_place"), list(itertools.product(PLACES, PLACES)))
def test_it_works_in_every_direction(dst_place, src_place, any_stream):
    target, source = placed(np.zeros(3, "f2"), dst_place), np.array([1, 0.1, 1e9], "f4")
    sc.copy(target, placed(source, src_place), any_stream, cast=True).wait(60)
    assert sc.to_host(target).tolist() == [1, 0.0999755859375, np.inf]


@st.composite
def views(draw, shape, dtype):
    """Gives a function from a block of bytes to a view of it, and the block's size."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    whole = [shape[axis] * abs(steps[axis]) for axis in order]
    skew = draw(st.sampled_from([0, 0, 1, dtype.itemsize, 16]))
    nbytes = int(np.prod(whole)) * dtype.itemsize

    def view(block):
        array = block[skew : skew + nbytes].view(dtype).reshape(whole).transpose(np.argsort(order))
        return array[(*(slice(None, None, each) for each in steps), ...)]

    return view, nbytes + 32


def operand_in(block, view, place):
    """The block in that place, and the view of it."""
    there = placed(block, place)
    if place != "device":
        return there, view(there)
    twin = view(block)
    address = there.ptr + twin.ctypes.data - block.ctypes.data
    return there, Foreign(address, twin.shape, twin.dtype.str, strides=twin.strides, owner=there)


@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 8, 20]), max_size=3))
def test_any_two_views_convert_and_no_other_byte_changes(data, shape):
    dst, src = data.draw(st.sampled_from([each for each in PAIRS if FLOATS[3] not in each]))
    (to, dst_bytes), (of, src_bytes) = (data.draw(views(shape, each)) for each in (dst, src))
    expected, values = random_bytes(dst_bytes), random_bytes(src_bytes, 1)
    of(values)[...] = np.arange(of(values).size).reshape(shape) % 251 * 1.01
    block, target = operand_in(expected, to, data.draw(st.sampled_from(PLACES)))
    _, source = operand_in(values, of, data.draw(st.sampled_from(PLACES)))
    sc.copy(target, source, cast=True).wait(60)
    to(expected)[...] = rounded(of(values), dst)
    assert sc.to_host(block).tobytes() == expected.tobytes()


@pytest.mark.parametrize("place", ["pageable", "pinned"])
def test_a_large_one_takes_bounded_scratch_memory(place, stream, settled):
    values = placed(np.random.default_rng(0).random(17 * MIB + 4), place)
    device = sc.device_empty(values.shape, "f4", stream)
    before = sc.stats().device_in_use
    with stall(stream):
        sc.copy(device, values, cast=True)
        assert 0 < sc.stats().device_in_use - before <= 66 * MIB
    assert np.array_equal(sc.to_host(device), values.astype("f4"))


@pytest.mark.simulator
def test_it_makes_do_with_little_device_memory():
    script = """
        device, values = sc.device_empty(8 * MIB, "f2"), np.full(8 * MIB, 7, "f8")
        sc.warm_up()
        simulator.knob("device_limit", simulator.knob("device_bytes") + 40 * MIB)
        sc.copy(device, values, cast=True)
        print(set(sc.to_host(device).view("u2")[::999].tolist()))
    """
    assert run_script(script) == "{18176}"


@pytest.mark.parametrize(
    ("place", "read", "expected"),
    [("pageable", "auto", 1), ("pinned", "now", 1), ("pinned", "auto", 2)],
)
def test_the_source_is_read_when_any_other_would_be(place, read, expected, stream):
    device, source = sc.device_empty(64, "f4", stream), placed(np.ones(64, "u1"), place)
    sc.copy(device, source, cast=True).wait(60)
    with stall(stream):
        sc.copy(device, source, read=read, cast=True)
        source[:] = 2
        del source
        placed(np.full(64, 9, "u1"), place)
    assert sc.to_host(device).tolist() == [expected] * 64


def test_a_graph_and_a_prepared_copy_convert_at_each_run(stream):
    device, source = sc.device_empty(64, "f2", stream), sc.pinned_empty(64, "f8")
    drain(stream)
    with capture(stream) as graph:
        sc.copy(device, source, stream, cast=True)
    for value, run in enumerate([graph.launch, sc.prepare(device, source, cast=True).run] * 2):
        source[:] = value
        run(stream)
        assert sc.to_host(device, stream).tolist() == [value] * 64
    graph.close()


def test_explain_names_the_kernel():
    plan = sc.explain(sc.device_empty(4, "f4"), np.zeros(4), cast=True)
    assert (plan.api, plan.staged, plan.reason) == (
        "kernel",
        True,
        "a kernel converts the elements",
    )
    assert sc.explain(sc.device_empty(4, "f8"), np.zeros(4), cast=True).api != "kernel"


@pytest.mark.parametrize(
    ("dst", "src", "cast", "error", "text"),
    [
        (
            np.zeros(2, "f2"),
            np.ones(2, "f4"),
            False,
            TypeError,
            "float32 but dst .* pass cast=True",
        ),
        (np.zeros(2, "i4"), np.ones(2, "f4"), False, TypeError, "int32; convert it first, or view"),
        (np.zeros(2, "i4"), np.ones(2, "i8"), True, TypeError, "cast is for float64"),
        (np.zeros(8, "u1"), np.ones(2, "f4"), True, TypeError, "cast is for float64"),
        (np.zeros(2, "f4"), np.ones(2, ">f8"), True, TypeError, "cast is for float64"),
        (np.zeros(2, "f4"), np.ones(8, "u1"), True, ValueError, r"src has shape \(8,\)"),
        (np.zeros(2, "f2"), np.ones(2, "f4"), "yes", TypeError, "cast has 'yes'"),
    ],
)
def test_bad_input_is_refused(dst, src, cast, error, text):
    for call in sc.copy, sc.prepare:
        with pytest.raises(error, match=text):
            call(dst, src, cast=cast)
    assert not dst.any()


def test_operands_that_share_memory_are_refused_and_neighbours_are_not():
    block = np.zeros(8, "f4")
    block[:4] = 3
    with pytest.raises(ValueError, match="dst and src share a range"):
        sc.copy(block.view("f2")[7:11], block[:4], cast=True)
    with pytest.raises(ValueError, match=r"src\[0\] overlaps dst\[0\]"):
        sc.copy_tree([block.view("f2")[7:11]], [block[:4]], cast=True)
    for call in sc.copy, sc.copy_tree:
        call(block.view("f2")[8:12], block[:4], cast=True).wait(60)
    assert block.view("f2")[8:13].tolist() == [3, 3, 3, 3, 0]


@pytest.mark.simulator
def test_it_raises_without_the_kernels():
    script = """
        try:
            sc.copy(np.zeros(2, "f2"), np.ones(2), cast=True)
        except sc.CudaError as error:
            print(error)
    """
    assert "12.8" in run_script(script, STREAMCOPY_SIM_VERSION=12040)


@pytest.mark.simulator
def test_an_empty_one_queues_nothing():
    with simulator.logged() as log:
        sc.copy(np.zeros((0, 3), "f2"), np.ones((0, 3)), cast=True)
    assert log.queued() == set()
