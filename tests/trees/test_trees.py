"""`to_device_tree`, and what counts as a tree."""

import array
import collections
import dataclasses
import io
import os
import types
from collections.abc import Mapping, MutableMapping

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamcopy as sc
from streamcopy.testing import capture, stall
from support import simulator
from support.basics import KIB, MIB, eventually, pinned_filled, values_in
from support.memory import DLPackOnly, Foreign

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    first: object
    second: object = dataclasses.field(default=None, init=False)

    def __post_init__(self):
        assert not isinstance(self.first, sc.DeviceArray)


def plain(tree, array_type):
    """A tree as something that compares by value, with its containers' types."""
    if isinstance(tree, np.ndarray | sc.DeviceArray):
        assert type(tree) is array_type
        return "array", tree.dtype, sc.to_host(tree).tolist()
    if isinstance(tree, Mapping):
        return type(tree), [(key, plain(each, array_type)) for key, each in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree), [plain(each, array_type) for each in tree]
    return (Sample, plain(tree.first, array_type)) if isinstance(tree, Sample) else tree


LEAVES = st.one_of(
    st.builds(np.arange, st.integers(0, 9), dtype=st.sampled_from(["u1", "f4", "i8"])),
    st.sampled_from([None, "text", b"bytes", 3, 2.5, np.float32(1)]),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.text(max_size=2) | st.integers(), inner, max_size=3),
        st.dictionaries(st.integers(), inner, max_size=3).map(collections.OrderedDict),
        st.builds(Point, inner, inner),
        st.builds(Sample, inner),
    ),
    max_leaves=12,
)


@given(TREES)
def test_any_tree_goes_there_and_back(tree):
    expected = plain(tree, np.ndarray)
    for there in sc.to_device_tree(tree), *sc.prefetch([tree]):
        assert plain(there, sc.DeviceArray) == expected
        assert plain(sc.to_host_async(there).result(60), np.ndarray) == expected
    assert plain(tree, np.ndarray) == expected


class Encoding(collections.UserDict):
    pass


class Wrapper(MutableMapping):
    def __init__(self, items, note=None):
        self._items, self.note = dict(items), note

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


class Attributes(dict):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.__dict__ = self


class Members(list):
    pass


KEEP_ATTRIBUTES = [collections.OrderedDict, Encoding, Wrapper]


@pytest.mark.parametrize(
    "kind", [*KEEP_ATTRIBUTES, Frozen, Attributes, collections.ChainMap, types.MappingProxyType]
)
def test_a_mapping_keeps_its_type_and_the_source_is_unchanged(kind):
    source = kind({"b": np.arange(2), "a": "text"})
    if kind in KEEP_ATTRIBUTES:
        source.note = "kept"
    result = sc.to_device_tree(source)
    assert plain(result, sc.DeviceArray) == plain(source, np.ndarray)
    assert getattr(result, "note", None) == getattr(source, "note", None)
    assert getattr(result, "b", result["b"]) is result["b"]


def test_a_default_factory_and_a_list_subclass_are_kept():
    result = sc.to_device_tree(collections.defaultdict(int, a=Members([np.ones(1)])))
    assert (result["new"], type(result["a"]), values_in(result["a"][0])) == (0, Members, {1})


def test_what_is_no_array_or_is_on_the_gpu_passes_through(stream):
    device = sc.to_device(b"a", stream)
    leaves = [device, Foreign.over(device), DLPackOnly(device), np.array(["name"]), os.environ]
    leaves += [{1}, range(3), bytearray(2), np.ndarray, object()]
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


def test_a_container_that_cannot_be_made_again_is_named():
    class Pair(tuple):
        def __new__(cls, left, right):
            return super().__new__(cls, (left, right))

    with pytest.raises(TypeError, match=r"^tree\[0\] cannot be made again"):
        sc.to_device_tree([Pair(np.ones(1), 2)])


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
