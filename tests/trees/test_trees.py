"""`to_device_tree`: which arrays move, and how. `test_kinds.py` has the containers."""

import array
import collections
import dataclasses
import io

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import capture, stall
from support import simulator
from support.basics import KIB, MIB, eventually, pinned_filled, run_script, values_in
from support.memory import DLPackOnly, Foreign

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    first: object


def test_what_is_no_array_or_is_on_the_gpu_passes_through(stream):
    device = sc.to_device(b"a", stream)
    leaves = [device, Foreign.over(device), DLPackOnly(device), np.array(["name"])]
    leaves += [range(3), bytearray(2), np.ndarray, object()]
    assert list(map(id, sc.to_device_tree(leaves))) == list(map(id, leaves))


def test_other_kinds_of_array_move():
    leaves = [array.array("h", [1]), memoryview(b"\1"), DLPackOnly(np.ones(1))]
    assert [values_in(each) for each in sc.to_device_tree(leaves)] == [{1}] * 3


def test_an_array_that_appears_twice_moves_once():
    shared = np.arange(3)
    result = sc.to_device_tree([shared, {"again": shared}, shared.view()])
    assert result[0] is result[1]["again"] is not result[2]


def test_results_follow_their_sources_library_unless_told(allocator):
    theirs, ours = sc.to_device(b"\1", like=allocator.like), sc.to_device(b"\2")
    assert sc.to_device_tree([theirs, ours]) == [theirs, ours]
    results = sc.to_device_tree([theirs, ours, np.full(1, 3)], like=allocator.like)
    assert results[0] is theirs
    assert [(type(each), values_in(each)) for each in results] == [
        (type(theirs), {value}) for value in (1, 2, 3)
    ]


@pytest.mark.simulator
def test_small_leaves_share_one_transfer(stream):
    tree = [np.full(100, i) for i in range(50)]
    with simulator.logged() as log:
        result = sc.to_device_tree(tree, stream)
    assert (log.queued(), len(log.sizes("cuLaunchKernel"))) == ({"cuLaunchKernel"}, 1)
    assert [values_in(each) for each in result] == [{i} for i in range(50)]


@pytest.mark.usefixtures("settled")
@pytest.mark.parametrize("move", [sc.to_device_tree, lambda tree: list(sc.prefetch([tree]))[0]])  # noqa: RUF015
def test_one_leaf_keeps_only_its_own_memory(move):
    before = sc.stats().device_in_use
    label = move([np.zeros(8 * MIB, "u1"), np.ones(KIB, "u1")])[1]
    eventually(lambda: sc.stats().device_in_use - before == KIB)
    assert values_in(label) == {1}


def test_read_now_and_capture_apply_to_every_leaf(stream):
    source = pinned_filled(8, 1)
    with stall(stream):
        early = sc.to_device_tree({"x": source}, stream, read="now")
        source[:] = 2
    with capture(stream) as graph:
        late = sc.to_device_tree([source, np.ones(1)], stream)
    source[:] = 3
    graph.launch()
    assert (values_in(early["x"]), values_in(late[0])) == ({1}, {3})


def nested(depth):
    return [nested(depth - 1)] if depth else np.ones(1)


def test_a_cycle_and_deep_nesting_are_refused():
    tree = {"y": [0]}
    tree["y"].append(Point(1, tree["y"]))
    with pytest.raises(ValueError, match=r'^tree\["y"\]\[1\]\.y is tree\["y"\] again'):
        sc.to_device_tree(tree)
    assert len(sc.to_device_tree(nested(100))) == 1
    with pytest.raises(ValueError, match=r"^tree(\[0\]){100} is nested over 100 deep"):
        sc.to_device_tree(nested(101))


@pytest.mark.usefixtures("settled")
@pytest.mark.parametrize(
    ("move", "root"),
    [
        (sc.to_device_tree, "tree"),
        (sc.to_host_async, "tree"),
        (lambda tree: list(sc.prefetch([tree])), "batch"),
    ],
)
def test_an_error_gives_the_leafs_path(move, root):
    before = sc.stats().device_in_use
    with pytest.raises(TypeError, match=rf'^{root}\["y"\]\[2\]\.first is dtype\(.O.\)'):
        move({"x": np.ones(1), "y": [1, np.ones(1), Sample(np.array([{}]))]})
    eventually(lambda: sc.stats().device_in_use == before)


def tied(array):
    square = array.reshape(4, 4)
    return [array, array.view(), array[:8], square, square.T, square.T, array.view("i4")]


@pytest.mark.parametrize("keep_ties", [False, True])
@pytest.mark.parametrize("like", [None, pytest.param("torch", marks=pytest.mark.gpu)])
def test_results_are_tied_only_on_request(keep_ties, like):
    tree = tied(np.arange(16, dtype="f4"))
    there = sc.to_device_tree(tree, like=like, keep_ties=keep_ties)
    assert [sc.to_host(each).tolist() for each in there] == [each.tolist() for each in tree]
    assert [there[0] is there[1], there[4] is there[5]] == [keep_ties] * 2
    addresses = {each.__cuda_array_interface__["data"][0] for each in there}
    assert len(addresses) == (5 if keep_ties else 7)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "move", [sc.to_device_tree, lambda tree: next(iter(sc.prefetch([tree])))], ids=["tree", "batch"]
)
def test_tied_bytes_cross_the_link_once(move):
    weights = pinned_filled(8 * MIB, 7)
    simulator.knob("link_bytes", 0)
    there = move([weights.view() for _ in range(3)])
    assert simulator.knob("link_bytes") == 8 * MIB
    sc.copy(there[0], np.zeros(8 * MIB, "u1"))
    assert [values_in(each) for each in there] == [{0}, {7}, {7}]


def test_a_tied_source_is_not_held_once_it_has_been_read(stream):
    source = bytearray(64)
    sc.to_device_tree([memoryview(source), memoryview(source)], stream)
    with stall(stream):
        there = sc.to_device_tree([memoryview(source), memoryview(source)], stream)
        source.clear()
    assert [values_in(each) for each in there] == [{0}, {0}]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"device": "cpu"}, ValueError, "device is 'cpu'"),
        ({"device": 99}, ValueError, "99"),
        ({"keep_ties": "yes"}, TypeError, "keep_ties"),
    ],
)
def test_bad_arguments_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        sc.to_device_tree([np.ones(1)], **options)


@pytest.mark.simulator
def test_device_names_where_every_array_goes():
    script = """
        here = sc.to_device(b"\\7", sc.Stream(0))
        there = sc.to_device_tree([np.ones(1), here], device="cuda:1")
        print([each.device for each in there], values_in(there[1]), end=" ")
        print(sc.to_device_tree(there, device=1) == there == sc.to_device_tree(there))
        try:
            sc.to_device_tree([], sc.Stream(0), device=1)
        except ValueError as error:
            print(error)
    """
    assert run_script(script, STREAMCOPY_SIM_DEVICES=2).splitlines() == [
        "[1, 1] {7} True",
        "device is 1 but stream is on device 0; pass one of them",
    ]


def test_a_state_dict_goes_through_torch_save_and_safetensors():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    safetensors = pytest.importorskip("safetensors.torch", reason="needs safetensors")
    model = torch.nn.Sequential(torch.nn.Linear(3, 4).bfloat16(), torch.nn.BatchNorm1d(4))
    state = model.state_dict()
    there = sc.to_device_tree(state)
    back = sc.to_host_async(there, like="torch").result(60)
    for tree in [there, back] if torch.cuda.is_available() else [back]:
        torch.save(tree, file := io.BytesIO())
        file.seek(0)
        assert tree._metadata == state._metadata
        for loaded in torch.load(file, "cpu"), safetensors.load(safetensors.save(tree)):
            torch.testing.assert_close(dict(loaded), dict(state), rtol=0, atol=0)
